//! The wire protocol's codecs.

#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::hint::black_box;
use std::iter;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use ucx_comm::MemoryKind;
use ucx_comm::protocol::descriptor::{self, Bulk, Entry, FramePath, MessageDescriptor};
use ucx_comm::protocol::record::Record;

criterion_main!(benches);
criterion_group!(benches, tags, descriptors);

fn tags(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("tag");
    for size in [8, 4096] {
        let record = Record::Tag { tag: 7, payload: &vec![1; size] };
        let mut wire = Vec::new();
        record.encode(&mut wire);
        group.bench_function(BenchmarkId::new("decode", size), |bencher| {
            bencher.iter(|| Record::decode(black_box(&wire)).unwrap());
        });
        group.bench_function(BenchmarkId::new("encode", size), |bencher| {
            bencher.iter(|| {
                wire.clear();
                black_box(&record).encode(black_box(&mut wire));
            });
        });
    }
}

fn descriptors(criterion: &mut Criterion) {
    const FRAME: &[u8] = &[1; 64];
    let bulk = Bulk {
        transfer: 0,
        host_chunk: 20,
        device_chunk: 27,
        staged: false,
        separate: false,
        direct: None,
    };
    let entry = Entry { len: FRAME.len(), kind: MemoryKind::Host, path: FramePath::Inline };

    let mut group = criterion.benchmark_group("descriptor of 64 B frames");
    for count in [1, 256] {
        let entries = vec![entry; count];
        let encode = |wire: &mut Vec<u8>| {
            wire.clear();
            let frames = iter::repeat_n(black_box(FRAME), count);
            MessageDescriptor::encode(
                wire,
                bulk,
                black_box(&entries),
                iter::empty(),
                b"header",
                None,
            );
            descriptor::padded(frames, |bytes| wire.extend_from_slice(bytes));
        };
        let mut wire = Vec::new();
        encode(&mut wire);
        group.throughput(Throughput::Elements(count as u64));
        group.bench_function(BenchmarkId::new("decode", count), |bencher| {
            bencher.iter(|| MessageDescriptor::decode(black_box(&wire)).unwrap());
        });
        group.bench_function(BenchmarkId::new("encode", count), |bencher| {
            bencher.iter(|| encode(black_box(&mut wire)));
        });
    }
}
