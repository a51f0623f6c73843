//! Taking a buffer from a pool and giving it back.

#![allow(missing_docs, reason = "criterion's macros make public functions")]

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use ucx_comm::Context;

const SIZES: [usize; 3] = [64, 64 << 10, 10_000_000];

criterion_main!(benches);
criterion_group!(benches, pools);

fn pools(criterion: &mut Criterion) {
    let context = Context::new().unwrap();
    let (host, shared) = (context.host_pool(), context.shared_pool());
    pool(criterion, "host pool", |size| host.alloc(size).unwrap().freeze());
    pool(criterion, "shareable pool", |size| shared.alloc(size).unwrap().freeze());
    #[cfg(feature = "cuda")]
    match context.device_pool() {
        Ok(device) => pool(criterion, "device pool", |size| device.alloc(size).unwrap().freeze()),
        Err(error) => eprintln!("device pool: skipped: {error}"),
    }
}

fn pool<B>(criterion: &mut Criterion, name: &str, alloc: impl Fn(usize) -> B) {
    let mut group = criterion.benchmark_group(name);
    for size in SIZES {
        group.bench_function(BenchmarkId::new("empty", size), |bencher| {
            bencher.iter(|| alloc(size));
        });
    }
    // Every other buffer stays in use, which leaves a thousand holes too small for the request.
    let buffers: Vec<_> = (0..2000).map(|_| alloc(4096)).collect();
    let _held: Vec<_> = buffers.into_iter().step_by(2).collect();
    group.bench_function("fragmented", |bencher| bencher.iter(|| alloc(8192)));
}
