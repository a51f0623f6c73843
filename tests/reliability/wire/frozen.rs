//! Samples of wire versions 1 to 4. Every later release must read them, so never change one.

use ucx_comm::MemoryKind::{Device, Host};
use ucx_comm::protocol::credit::{self, charge};
use ucx_comm::protocol::descriptor::{self, Buffered, Bulk, Entry, FramePath, MessageDescriptor};
use ucx_comm::protocol::direct::{self, Direct};
use ucx_comm::protocol::hello::{self, Hello, Invitation};
use ucx_comm::protocol::limits::Limits;
use ucx_comm::protocol::one_sided::{
    self, Attachment, Control, GateId, Refusal, Reply, Request, Way,
};
use ucx_comm::protocol::record::{self, Prefix, Record, TAGS};
use ucx_comm::protocol::ticket::GrantId;
use ucx_comm::protocol::{Allocation, FileId, LoanId, MapEntry};
use ucx_comm::{Access, Ticket};

#[test]
fn the_handshake() {
    assert_eq!(hello::MAGIC, 0x7563_7863);
    assert_eq!(hello::read_greeting(&hex("0500000000000000 ad88060eba4d712d")).unwrap(), 5);

    let sample = hex("0100 0100 0100 1500 0100000000000000 efcdab8967452301
        0000000400000000 0000100000000000 0000000040000000
        0000400000000000 0000000800000000 0000010000000000");
    let limits = Limits {
        header_size: 64 << 20,
        frames: 1 << 20,
        message_size: 256 << 30,
        window: 4 << 20,
        unread: 128 << 20,
        channels: 1 << 16,
    };
    let host = 0x0123_4567_89ab_cdef;
    let hello = Hello {
        oldest_version: 1,
        newest_version: 1,
        ucx: (1, 21),
        cuda: true,
        host,
        limits,
        guard_page: 0,
        properties: Default::default(),
    };
    assert_eq!(Hello::decode(&sample).unwrap(), hello);
    assert_eq!(hello.encode(), sample);

    let sample = hex("39300000 07000000 0001000000000000 aabbcc");
    let ledger = Some(FileId { descriptor: 7, inode: 256 });
    let invitation = Invitation { process: 12_345, ledger, worker: &[0xaa, 0xbb, 0xcc] };
    assert_eq!(Invitation::decode(&sample), Ok(invitation));
    assert_eq!(invitation.encode(), sample);
}

#[test]
fn every_record() {
    let prefix = Prefix { connection: 0x0102_0304, sequence: 0xff };
    let samples = [
        ("01 0700000000000080 6869", Record::Tag { tag: 1 << 63 | 7, payload: b"hi" }),
        ("02 0700000000000000 aa", Record::TagDescriptor { tag: 7, descriptor: &[0xaa] }),
        ("03 02000000 aa", Record::Message { channel: 2, descriptor: &[0xaa] }),
        ("04 02000000 c0", Record::Open { channel: 2, header: &[0xc0] }),
        (
            "05 ffffffff 0001000000000000 0002000000000000",
            Record::Credit { flow: TAGS, window: 256, connection: 512 },
        ),
        ("06 02000000", Record::Blocked { flow: 2 }),
        ("07 02000000 00", Record::End { channel: 2, reason: None }),
        ("07 02000000 01 6e6f", Record::End { channel: 2, reason: Some("no") }),
        ("08 02000000 00", Record::Stop { channel: 2, reason: None }),
        ("08 02000000 01", Record::Stop { channel: 2, reason: Some("") }),
        ("09", Record::Goodbye),
        ("0a 01", Record::Settled { complete: true }),
        ("0b", Record::Abort),
        ("0c 00400000 09 aa", Record::First { len: 16_384, align: 9, bytes: &[0xaa] }),
        ("0d bb", Record::More { bytes: &[0xbb] }),
    ];
    for (sample, record) in samples {
        let sample = hex(&format!("04030201 ff {sample}"));
        let (read, rest) = Prefix::decode(&sample).unwrap();
        assert_eq!((read, Record::decode(rest)), (prefix, Ok(record)));
        let mut written = prefix.encode().to_vec();
        record.encode(&mut written);
        assert_eq!(written, sample);
    }
}

#[test]
fn what_version_2_adds() {
    let sample = hex("0100 0200 0100 1500 0000000000000000 0100000000000000
        0100000000000000 0100000000000000 0100000000000000
        0100000000000000 0100000000000000 0100000000000000 0000341200000000");
    let hello = Hello::decode(&sample).unwrap();
    assert_eq!((hello.newest_version, hello.guard_page), (2, 0x1234_0000));
    assert_eq!(hello.encode(), sample);

    let sample = hex("0e 0100 09 0200 0a01");
    let Ok(Record::Batch { mut records }) = Record::decode(&sample) else { panic!("not a batch") };
    for expected in [Record::Goodbye, Record::Settled { complete: true }] {
        assert_eq!(Record::decode(record::unbatch(&mut records).unwrap()), Ok(expected));
    }
    assert!(records.is_empty());

    let sample = hex("2a000000 14 1c b4 00000000 01000000 0200001000000000");
    assert_eq!(MessageDescriptor::decode(&sample).unwrap().bulk.direct, Some(Direct(11)));
    assert_eq!(Direct(11).shares(1_610), (0..510, 510..1_610));
    assert_eq!(direct::REPLY, 0x8000_0000);

    let sample = hex("0100000000000000 0020000000000000 0300000000000000");
    let entry = MapEntry { offset: 1, address: 0x2000, len: 3 };
    assert_eq!(direct::decode_map(&sample, 0..4).unwrap()[..], [entry]);
}

#[test]
fn what_version_3_adds() {
    for (sample, record) in [
        ("0f 00001000", Record::Room { bytes: 1 << 20 }),
        ("10 2a000000 01", Record::Cancel { transfer: 42, declined: true }),
        (
            "11 2a000000 0100000000000000 0200000000000000",
            Record::Decline { transfer: 42, host: 1, device: 2 },
        ),
        ("12 0700000000000000", Record::Want { tag: 7 }),
        ("13 0700000000000000", Record::Unwant { tag: 7 }),
    ] {
        assert_eq!(Record::decode(&hex(sample)), Ok(record));
    }

    let sample = hex("00000000 14 1c 08 01000000 01000000 0000000100000000 05000000 40000000 c0");
    let message = MessageDescriptor::decode(&sample).unwrap();
    assert_eq!(
        (message.buffered, message.contents),
        (Some(Buffered { slot: 5, offset: 64 }), &[0xc0][..])
    );
    assert_eq!(credit::message_charge(1, 1, &message.totals), 8_513);
    assert_eq!(credit::eager(&message.totals), 1 << 16);

    assert_eq!(Limits::default().eager_budget(), 4 << 20);
    assert_eq!([2, 3].map(|version| direct::most_map_entries(8 << 20, version)), [1024, 4096]);
    assert_eq!(record::mark(TAGS, 7, 9), 0xd9547459);
}

#[test]
fn a_descriptor_with_every_route() {
    let padding = "00".repeat(62);
    let sample = hex(&format!(
        "2a000000 14 1b 01 01000000 07000000
        0002000000000000 8000000000000000 0100000100000000 0200001000000000
        830a000000000000 8414000000000000 0001000000000000
        03000000 09000000 0001000000000000 4000000000000000
        c0 6869 {padding} 21"
    ));
    let bulk = Bulk {
        transfer: 42,
        host_chunk: 20,
        device_chunk: 27,
        staged: true,
        separate: false,
        direct: None,
    };
    let entries = [
        (2, Host, FramePath::Inline),
        (0, Device, FramePath::Inline),
        (1 << 16, Host, FramePath::Lent),
        (1 << 20, Host, FramePath::Alone),
        (10, Device, FramePath::NewPack),
        (20, Device, FramePath::Packed),
        (1, Host, FramePath::Inline),
    ]
    .map(|(len, kind, path)| Entry { len, kind, path });
    let note = LoanId { slot: 3, slab: FileId { descriptor: 9, inode: 256 }, offset: 64 };

    let descriptor = MessageDescriptor::decode(&sample).unwrap();
    assert_eq!((descriptor.bulk, descriptor.header_len), (bulk, 1));
    assert!(descriptor.entries().eq(entries) && descriptor.loans().eq([note]));
    let segments = descriptor::segments(descriptor.entries());
    let layout: Vec<_> =
        segments.iter().map(|segment| (segment.len, &segment.frames[..])).collect();
    assert_eq!(layout, [(1 << 20, &[(3, 0)][..]), (276, &[(4, 0), (5, 256)])]);

    let mut written = Vec::new();
    let inline = [&b"hi"[..], b"", b"!"].into_iter();
    MessageDescriptor::encode(&mut written, bulk, &entries, [note].into_iter(), &[0xc0], None);
    descriptor::padded(inline, |bytes| written.extend(bytes));
    assert_eq!(written, sample);
}

/// Both sides work a record's charge out for themselves, so it is part of the wire.
#[test]
fn the_charge_for_a_record() {
    assert_eq!(charge(8, 0, false), 264);
    assert_eq!(charge(100, 3, true), 8_740);
}

pub fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    let byte = |start| u8::from_str_radix(&digits[start..start + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

pub const TICKET: &str = "01 03 01 0807060504030201 0900000000000000 0010000000000000 976c938a";

/// Each of them in msgpack, with names in ASCII and other bytes in hexadecimal after a `%`.
pub fn controls() -> Vec<(&'static str, Control)> {
    let (grant, file) = (GrantId { owner: 1, serial: 2 }, FileId { descriptor: 3, inode: 4 });
    let request = Request { number: 5, grant, ranges: vec![(6, 7)] };
    let gate = GateId { file, index: 8, serial: 9 };
    let allocation = Allocation { id: 1, address: 2, len: 3, handle: [4; 8] };
    let reply = |reply| Control::Reply { number: 5, reply };
    let refusal = |refusal| reply(Reply::Refused(refusal));
    let attached = |way| {
        let (readable, writable, pages) = (true, false, Some(1));
        reply(Reply::Attached(Attachment { readable, writable, address: 6, len: 7, pages, way }))
    };
    vec![
        ("%81a6 Attach %9205920102", Control::Attach { number: 5, grant }),
        ("%81a3 Get %930592010291920607", Control::Get(request.clone())),
        ("%81a3 Put %930592010291920607", Control::Put(request)),
        ("%81a4 Note %92920102 %9107", Control::Note { grant, bytes: vec![7] }),
        ("%a5 Noted", Control::Noted),
        ("%81a9 Shortened %920102", Control::Shortened(grant)),
        ("%81a7 Revoked %920102", Control::Revoked(grant)),
        ("%81a8 Released %920102", Control::Released(grant)),
        ("%81a5 Reply %9205a4 Done", reply(Reply::Done)),
        ("%81a5 Reply %9205a6 Served", reply(Reply::Served)),
        ("%81a5 Reply %920581a7 Refused %a7 Unknown", refusal(Refusal::Unknown)),
        ("%81a5 Reply %920581a7 Refused %a7 Revoked", refusal(Refusal::Revoked)),
        ("%81a5 Reply %920581a7 Refused %a7 Expired", refusal(Refusal::Expired)),
        ("%81a5 Reply %920581a7 Refused %ab OutOfBounds", refusal(Refusal::OutOfBounds)),
        ("%81a5 Reply %920581a7 Refused %a6 Denied", refusal(Refusal::Denied)),
        ("%81a5 Reply %920581a7 Refused %81a6 Failed %a1 x", refusal(Refusal::Failed("x".into()))),
        (
            "%81a5 Reply %920581a8 Attached %96c3c206070181a4 Host %939203040809",
            attached(Way::Host(gate)),
        ),
        (
            "%81a5 Reply %920581a8 Attached %96c3c206070181a6 Device %92939203040809 %94010203980404040404040404",
            attached(Way::Device(gate, allocation)),
        ),
        (
            "%81a5 Reply %920581a8 Attached %96c3c206070181a4 Rdma %929101c0",
            attached(Way::Rdma(vec![1], None)),
        ),
    ]
}

#[test]
fn what_version_4_adds() {
    for (sample, record) in [
        ("14 aa", Record::OneSided { control: &[0xaa] }),
        ("15 aa", Record::Probe { allocation: &[0xaa] }),
        ("16", Record::Unmappable),
    ] {
        assert_eq!(Record::decode(&hex(sample)), Ok(record));
    }
    for (sample, control) in controls() {
        let bytes = |word: &str| word.strip_prefix('%').map_or_else(|| word.into(), hex);
        let sample = Vec::from_iter(sample.split(' ').flat_map(bytes));
        assert_eq!((control.encode(), Control::decode(&sample)), (sample.clone(), Ok(control)));
    }
    assert_eq!(one_sided::encode_pages(&[(1, 2)]), hex("0100000000000000 0200000000000000"));

    let ticket = Ticket::from_bytes(&hex(TICKET)).unwrap();
    assert_eq!((ticket.len(), ticket.access(), ticket.kind()), (4096, Access::ReadWrite, Device));
    assert_eq!(ticket.to_bytes(), hex(TICKET));

    let handle = "0400000000000000".repeat(8);
    let sample = hex(&format!(
        "07000000 01000000 0100000000000000 0020000000000000 0001000000000000 {handle}
        0000000000000000 1020000000000000 0300000000000000"
    ));
    let map = direct::DeviceMap::decode(&sample, 3).unwrap();
    assert_eq!(
        map.allocations[..],
        [Allocation { id: 1, address: 0x2000, len: 256, handle: [4; 8] }]
    );
    assert_eq!(
        (map.loan, &map.entries[..]),
        (Some(7), &[MapEntry { offset: 0, address: 0x2010, len: 3 }][..])
    );
    assert_eq!((map.encode(), Direct::LENDS), (sample, Direct(1)));
}
