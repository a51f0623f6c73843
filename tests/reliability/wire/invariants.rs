//! What must hold for any bytes at all. The property tests and the fuzz targets both call these.

use serde::de::IgnoredAny;
use ucx_comm::protocol::descriptor::{self, FramePath, MessageDescriptor};
use ucx_comm::protocol::hello::{self, Hello, Invitation};
use ucx_comm::protocol::one_sided::{self, Control};
use ucx_comm::protocol::record::{self, Prefix, Record};
use ucx_comm::protocol::{MapEntry, direct, python};
use ucx_comm::{ErrorKind, Message, Ticket};

pub fn record(bytes: &[u8]) {
    let Ok((prefix, rest)) = Prefix::decode(bytes) else { return };
    assert_eq!([&prefix.encode(), rest].concat(), bytes);
    let Ok(record) = Record::decode(rest) else { return };
    let mut encoded = Vec::new();
    record.encode(&mut encoded);
    assert_eq!(Record::decode(&encoded), Ok(record));
    assert!(encoded.len() <= rest.len());
    if let Record::Batch { records } = record {
        let (mut rest, mut again) = (records, Vec::new());
        while let Ok(inner) = record::unbatch(&mut rest) {
            record::batch(&mut again, inner);
        }
        assert!(records.starts_with(&again));
    }
}

/// An accepted map can be followed without further checks.
pub fn map(bytes: &[u8]) {
    if let Ok(map) = direct::DeviceMap::decode(bytes, 4096) {
        assert_eq!(map.encode(), bytes);
        assert!(map.entries.iter().all(|entry| entry.offset + entry.len <= 4096));
    }
    let share = 100..1 << 40;
    let Ok(entries) = direct::decode_map(bytes, share.clone()) else { return };
    assert_eq!(direct::encode_map(&entries), bytes);
    let mut end = share.start;
    for MapEntry { offset, address, len } in entries {
        assert!(offset >= end && len > 0 && address.checked_add(len).is_some());
        end = offset + len;
    }
    assert!(end <= share.end);
}

/// An accepted descriptor can be taken apart without further checks.
pub fn descriptor(bytes: &[u8]) {
    let Ok(descriptor) = MessageDescriptor::decode(bytes) else { return };
    let entries: Vec<_> = descriptor.entries().collect();
    let routed = |path| entries.iter().filter(move |entry| entry.path == path);
    assert_eq!(entries.iter().map(|entry| entry.len).sum::<usize>(), descriptor.totals.payload);
    assert_eq!(descriptor.loans().count(), routed(FramePath::Lent).count());

    let inline = routed(FramePath::Inline).filter(|entry| entry.len > 0);
    let end = inline.fold(0, |used, entry| descriptor::inline_offset(used) + entry.len);
    assert_eq!(end, descriptor.totals.inline);
    let in_record = if descriptor.buffered.is_some() { 0 } else { end };
    assert_eq!(descriptor.header_len + in_record, descriptor.contents.len());

    let segments = descriptor::segments(descriptor.entries());
    assert_eq!(descriptor.totals.has_bulk, !segments.is_empty());
    let mut placed = vec![0; entries.len()];
    for segment in segments {
        let mut end = 0;
        for (index, offset) in segment.frames {
            assert!(offset >= end && offset % descriptor::alignment(segment.kind) == 0);
            assert_eq!(entries[index].kind, segment.kind);
            end = offset + entries[index].len;
            placed[index] += 1;
        }
        assert_eq!(end, segment.len);
    }
    for (entry, times) in entries.iter().zip(placed) {
        assert_eq!(times, usize::from(!matches!(entry.path, FramePath::Inline | FramePath::Lent)));
    }
}

/// The bytes are tried as they are, and with the checksum that gets them past the first check.
pub fn ticket(bytes: &[u8]) {
    let sealed = [bytes, &sha1_smol::Sha1::from(bytes).digest().bytes()[..4]].concat();
    for bytes in [bytes, &sealed] {
        match Ticket::from_bytes(bytes) {
            Ok(ticket) => assert_eq!(ticket.to_bytes(), bytes),
            Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidTicket),
        }
    }
}

pub fn control(bytes: &[u8]) {
    if let Ok(pages) = one_sided::decode_pages(bytes, 1 << 40) {
        assert!(bytes.starts_with(&one_sided::encode_pages(&pages)));
        assert!(pages.iter().all(|(offset, len)| offset + len <= 1 << 40));
    }
    let Ok(control) = Control::decode(bytes) else { return };
    if let Control::Get(request) | Control::Put(request) = &control {
        assert!(request.total() <= one_sided::LONGEST_REQUEST);
    }
    assert_eq!(Control::decode(&control.encode()), Ok(control));
}

pub fn handshake(bytes: &[u8]) {
    if let Ok(tag) = hello::read_greeting(bytes) {
        assert!(bytes.starts_with(&hello::greeting(tag)));
    }
    match Hello::decode(bytes) {
        Ok(hello) => {
            assert_eq!(Hello::decode(&hello.encode()).unwrap(), hello);
            assert!(u32::try_from(hello.limits.longest_record()).is_ok());
        }
        Err(error) => assert_eq!(error.kind(), ErrorKind::Protocol),
    }
    if let Ok(invitation) = Invitation::decode(bytes) {
        assert_eq!(Invitation::decode(&invitation.encode()), Ok(invitation));
    }
}

pub fn python(bytes: &[u8]) {
    if let Ok(len) = python::read_object_len(bytes) {
        assert_eq!((len as u64).to_le_bytes(), bytes);
    }

    let mut frames = Vec::new();
    if python::read_multi_header(bytes, &mut frames).is_ok() {
        let mut again = Vec::new();
        let [header] = &python::multi_headers(&frames)[..] else { panic!("too many frames") };
        assert_eq!(python::read_multi_header(header, &mut again), Ok(false));
        assert_eq!(again, frames);
    }

    let Some((prelude, table)) = bytes.split_at_checked(python::DASK_PRELUDE_LEN) else { return };
    let Ok(count) = python::read_dask_prelude(prelude) else { return };
    assert_eq!(python::read_dask_prelude(&python::dask_prelude(count)), Ok(count));
    let Some(count) = count else { return };
    if let Ok(frames) = python::read_dask_table(table, count) {
        assert_eq!(frames.len(), count);
        assert_eq!(python::read_dask_table(&python::dask_table(&frames), count), Ok(frames));
    }
}

/// Neither deep nesting nor a huge declared length does more than fail.
pub fn header(bytes: &[u8]) {
    let message = Message::from_raw_header(bytes.to_vec());
    let decoded = [
        message.header::<IgnoredAny>().map(drop),
        message.header::<serde_json::Value>().map(drop),
        message.header::<(u64, Vec<&str>, Option<&[u8]>)>().map(drop),
    ];
    for error in decoded.into_iter().filter_map(Result::err) {
        assert!(matches!(error.kind(), ErrorKind::Header | ErrorKind::LimitExceeded));
    }
}
