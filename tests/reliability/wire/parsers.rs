//! Each parser reads back what was written, and survives that being damaged.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use ucx_comm::protocol::descriptor::{self, Bulk, Entry, FramePath, MessageDescriptor};
use ucx_comm::protocol::direct::{self, Direct};
use ucx_comm::protocol::hello::{self, Hello, Invitation};
use ucx_comm::protocol::limits::Limits;
use ucx_comm::protocol::record::{Prefix, Record};
use ucx_comm::protocol::{FileId, LoanId, MapEntry, python};
use ucx_comm::{MemoryKind, Message, Ticket};

use super::frozen::{TICKET, controls, hex};
use super::{invariants, seeded};
use crate::support::{KIB, MIB, pattern};

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn noise_is_harmless(bytes in vec(any::<u8>(), 0..100)) {
        invariants::record(&bytes);
        invariants::descriptor(&bytes);
        invariants::map(&bytes);
        invariants::handshake(&bytes);
        invariants::python(&bytes);
        invariants::header(&bytes);
        invariants::ticket(&bytes);
        invariants::control(&bytes);
    }

    #[test]
    fn records(prefix: (u32, u8), numbers: (u32, u64, u64), text in ".{0,20}", harm in harm()) {
        let prefix = Prefix { connection: prefix.0, sequence: prefix.1 };
        for record in every_record(numbers, &text) {
            let mut bytes = prefix.encode().to_vec();
            record.encode(&mut bytes);
            let (read, rest) = Prefix::decode(&bytes).unwrap();
            assert_eq!((read, Record::decode(rest)), (prefix, Ok(record)));
            invariants::record(&harm.to(bytes));
        }
    }

    #[test]
    fn descriptors(frames in vec(frame(), 0..30), header in vec(any::<u8>(), 0..20), harm in harm()) {
        let entries = with_paths(frames);
        let routed = |path| entries.iter().filter(move |entry| entry.path == path);
        let slab = FileId { descriptor: 3, inode: 4 };
        let notes: Vec<_> =
            routed(FramePath::Lent).map(|entry| LoanId { slot: 2, slab, offset: entry.len }).collect();
        let inline: Vec<_> = routed(FramePath::Inline).map(|entry| pattern(1, entry.len)).collect();
        let bulk = Bulk { transfer: 9, host_chunk: 20, device_chunk: 27, staged: true, separate: false, direct: Some(Direct(11)) };

        let mut bytes = Vec::new();
        let (lent, copied) = (notes.iter().copied(), inline.iter().map(Vec::as_slice));
        MessageDescriptor::encode(&mut bytes, bulk, &entries, lent, &header, None);
        descriptor::padded(copied, |part| bytes.extend(part));

        let descriptor = MessageDescriptor::decode(&bytes).unwrap();
        assert_eq!(descriptor.bulk, bulk);
        assert!(descriptor.entries().eq(entries.iter().copied()) && descriptor.loans().eq(notes));
        let (read_header, contents) = descriptor.contents.split_at(descriptor.header_len);
        assert_eq!(read_header, header);
        let mut end = 0;
        for frame in inline.iter().filter(|frame| !frame.is_empty()) {
            let start = descriptor::inline_offset(end);
            end = start + frame.len();
            assert!(contents[start..end] == frame[..]);
        }
        invariants::descriptor(&bytes);
        invariants::descriptor(&harm.to(bytes));
    }

    #[test]
    fn maps(rows in vec((0..70usize, 0..usize::MAX / 2, 1..MIB), 1..20), harm in harm()) {
        let mut end = 100;
        let place = |(gap, address, len)| {
            let offset = end + gap;
            end = offset + len;
            MapEntry { offset, address, len }
        };
        let entries: Vec<_> = rows.into_iter().map(place).collect();
        let bytes = direct::encode_map(&entries);
        assert_eq!(direct::decode_map(&bytes, 100..end).unwrap()[..], entries);
        assert!(direct::decode_map(&bytes, 100..end - 1).is_err());
        let dense = entries[0].offset < 164 && entries.windows(2).all(|pair| pair[1].offset < pair[0].offset + pair[0].len + 64);
        assert_eq!(direct::covers(&entries, 100..end, MemoryKind::Host), dense);
        assert!(!direct::covers(&entries, 100..end + 64, MemoryKind::Host));
        invariants::map(&harm.to(bytes));
    }

    #[test]
    fn tickets_and_controls(harm in harm()) {
        let ticket = hex(TICKET);
        let harmed = harm.to(ticket.clone());
        assert_eq!(Ticket::from_bytes(&harmed).is_ok(), harmed == ticket);
        invariants::ticket(&harm.to(ticket[..27].into()));
        for (_, control) in controls() {
            invariants::control(&harm.to(control.encode()));
        }
    }

    #[test]
    fn handshakes(tag: u64, cuda: bool, size in 0..MIB, worker in vec(any::<u8>(), 1..50), harm in harm()) {
        assert_eq!(hello::read_greeting(&hello::greeting(tag)).unwrap(), tag);
        let limits = Limits { header_size: size, window: size + 1, ..Limits::default() };
        let properties = [("boot".into(), tag), (String::new(), 0)].into();
        let hello = Hello { oldest_version: 1, newest_version: 3, ucx: (1, 21), cuda, host: tag, limits, guard_page: !tag, properties };
        assert_eq!(Hello::decode(&hello.encode()).unwrap(), hello);
        let ledger = cuda.then_some(FileId { descriptor: 5, inode: tag });
        let invitation = Invitation { process: 6, ledger, worker: &worker };
        assert_eq!(Invitation::decode(&invitation.encode()), Ok(invitation));

        for bytes in [hello::greeting(tag), hello.encode(), invitation.encode()] {
            invariants::handshake(&harm.to(bytes));
        }
    }

    #[test]
    fn python_framings(frames in vec(any::<(bool, u64)>(), 1..250), harm in harm()) {
        let mut table: Vec<u8> = frames.iter().map(|frame| frame.0.into()).collect();
        table.resize(frames.len().next_multiple_of(8), 0);
        table.extend(frames.iter().flat_map(|frame| frame.1.to_le_bytes()));
        let infos = python::read_dask_table(&table, frames.len()).unwrap();
        let read = infos.iter().map(|info| (info.kind() == MemoryKind::Device, info.len() as u64));
        assert!(read.eq(frames.iter().copied()));
        assert_eq!(python::dask_table(&infos), table);
        invariants::python(&harm.to([python::dask_prelude(Some(frames.len())), table].concat()));

        let mut read = Vec::new();
        for header in python::multi_headers(&infos) {
            let more = python::read_multi_header(&header, &mut read).unwrap();
            assert_eq!(more, read.len() < infos.len());
            invariants::python(&harm.to(header));
        }
        assert_eq!(read, infos);
    }

    #[test]
    fn headers(header: (u64, Vec<(String, Option<i32>)>), harm in harm()) {
        let message = Message::new(&header).unwrap();
        assert_eq!(message.header::<(u64, Vec<(String, Option<i32>)>)>().unwrap(), header);
        invariants::header(&harm.to(message.raw_header().to_vec()));
    }
}

fn every_record((small, large, other): (u32, u64, u64), text: &str) -> [Record<'_>; 22] {
    let (channel, bytes, flag) = (small, text.as_bytes(), large % 2 == 0);
    [
        Record::Tag { tag: large, payload: bytes },
        Record::TagDescriptor { tag: large, descriptor: bytes },
        Record::Message { channel, descriptor: bytes },
        Record::Open { channel, header: bytes },
        Record::Credit { flow: small, window: large, connection: other },
        Record::Blocked { flow: small },
        Record::End { channel, reason: flag.then_some(text) },
        Record::Stop { channel, reason: flag.then_some(text) },
        Record::Goodbye,
        Record::Settled { complete: flag },
        Record::Abort,
        Record::First { len: small, align: other as u8, bytes },
        Record::More { bytes },
        Record::Batch { records: bytes },
        Record::Room { bytes: small },
        Record::Cancel { transfer: small, declined: small % 2 == 0 },
        Record::Decline { transfer: small, host: large, device: other },
        Record::Want { tag: large },
        Record::Unwant { tag: large },
        Record::OneSided { control: bytes },
        Record::Probe { allocation: bytes },
        Record::Unmappable,
    ]
}

/// Gives each frame a path that it can take.
fn with_paths(frames: Vec<(usize, MemoryKind, bool)>) -> Vec<Entry> {
    let mut packing = Vec::new();
    let entry = |(len, kind, lent)| {
        let path = match (len, kind) {
            (1.., MemoryKind::Host) if lent => FramePath::Lent,
            (0, _) | (..200, MemoryKind::Host) => FramePath::Inline,
            _ if len > 128 * KIB => FramePath::Alone,
            _ if packing.contains(&kind) && len % 4 > 0 => FramePath::Packed,
            _ => {
                packing.push(kind);
                FramePath::NewPack
            }
        };
        Entry { len, kind, path }
    };
    frames.into_iter().map(entry).collect()
}

/// A length, a kind, and whether to lend it.
fn frame() -> impl Strategy<Value = (usize, MemoryKind, bool)> {
    let len = prop_oneof![Just(0), 1..200usize, 1..200 * KIB, 1..MIB * MIB];
    let kind = prop_oneof![Just(MemoryKind::Host), Just(MemoryKind::Device)];
    (len, kind, proptest::bool::weighted(0.2))
}

/// Damage that leaves enough intact to get past a parser's first checks.
#[derive(Debug)]
struct Harm {
    overwrites: Vec<(Index, u8)>,
    cut: Option<Index>,
}

fn harm() -> impl Strategy<Value = Harm> {
    let byte = prop_oneof![any::<u8>(), 0..5u8, Just(u8::MAX)];
    (vec((any::<Index>(), byte), 0..4), proptest::option::weighted(0.3, any::<Index>()))
        .prop_map(|(overwrites, cut)| Harm { overwrites, cut })
}

impl Harm {
    fn to(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        // Every format has its structure at the front.
        let front = bytes.len().min(256);
        for (index, byte) in &self.overwrites {
            bytes[index.index(front)] = *byte;
        }
        if let Some(cut) = self.cut {
            bytes.truncate(cut.index(bytes.len()));
        }
        bytes
    }
}
