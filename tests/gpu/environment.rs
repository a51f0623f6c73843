//! What the process can see of CUDA, and what UCX can do with it.

use std::fs;
use std::path::Path;

use tempfile::{TempDir, tempdir_in};
use ucx_comm::cudarc::driver::{CudaContext, result, sys};
use ucx_comm::{Placement, cuda_device_count};

use crate::fixture::echo;
use crate::*;

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn host_only_use_makes_no_cuda_context() {
    pair(
        async |Side { endpoint, .. }| {
            assert_usable(endpoint).await;
            endpoint
                .send_message(Message::new(&()).unwrap().with_frame(vec![0; MIB]))
                .await
                .unwrap();
        },
        async |Side { context, endpoint, .. }| {
            assert_usable(endpoint).await;
            endpoint.recv_message().await.unwrap();
            assert!(context.ucx().supports_cuda());
            assert!(!has_cuda_context());
            context.device_pool().unwrap();
            assert!(has_cuda_context());
        },
    );
}

fn has_cuda_context() -> bool {
    (0..cuda_device_count().unwrap()).any(|ordinal| {
        let device = result::device::get(ordinal as i32).unwrap();
        let (mut flags, mut active) = (0, 0);
        // SAFETY: the handle came from CUDA, and both pointers are to locals.
        unsafe { sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut active) }
            .result()
            .unwrap();
        active != 0
    })
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn visible_devices_give_the_right_gpu_or_a_clear_error() {
    let asker = Role::new(async |parent, ()| {
        let context = Link::SharedMemory.context();
        parent.tell(match context.device_pool() {
            Ok(_) => Ok(uuid(Gpu::new(&context).stream.context())),
            Err(error) => Err(error.to_string()),
        });
    });
    run(async {
        let ask = async |role: Role<()>| -> Result<String, String> { role.spawn(()).hear().await };
        let with = |value: &str| asker.env("CUDA_VISIBLE_DEVICES", value);
        let first = ask(asker.env_remove("CUDA_VISIBLE_DEVICES")).await.unwrap();
        for name in ["0", &first] {
            assert_eq!(ask(with(name)).await.unwrap(), first);
        }
        for name in ["", "MIG-00000000-0000-0000-0000-000000000000"] {
            let error = ask(with(name)).await.unwrap_err();
            assert!(error.contains("CUDA_VISIBLE_DEVICES"), "{error}");
        }
    });
}

/// The GPU's name, as `CUDA_VISIBLE_DEVICES` takes it.
fn uuid(cuda: &CudaContext) -> String {
    let bytes = cuda.uuid().unwrap().bytes.map(|byte| byte.to_ne_bytes()[0]);
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    format!("GPU-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &hex[range]).join("-"))
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_receiver_without_a_gpu_gets_device_frames_on_the_host() {
    const SIZES: [usize; 2] = [100, 10 * MIB];
    Pair::new().env("CUDA_VISIBLE_DEVICES", "").run(
        async |Side { context, endpoint, .. }| {
            let gpu = Gpu::new(context);
            for seed in 0..2 {
                let shape = SIZES.map(|len| (Kind::Pool, len));
                endpoint.send_message(gpu.message(seed, &shape)).await.unwrap();
            }
            assert_usable(endpoint).await;
        },
        async |Side { endpoint, .. }| {
            let frames = endpoint.recv_message().await.unwrap().into_frames();
            for ((seed, frame), len) in (0..).zip(frames).zip(SIZES) {
                assert_pattern(frame.as_host().unwrap(), seed, len);
            }
            let mut incoming = endpoint.recv_header().await.unwrap();
            let error = incoming.place(0, Placement::Device).unwrap_err();
            assert_error(&error, ErrorKind::Unsupported, &["GPU"]);
            incoming.decline();
            assert_usable(endpoint).await;
        },
    );
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_ucx_without_cuda_transports_refuses_device_buffers() {
    refuses_device_buffers(Pair::new().env("UCX_TLS", "tcp"), "UCX_TLS lacks cuda_copy");
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_ucx_without_its_cuda_module_refuses_device_buffers() {
    refuses_device_buffers(Pair::new().env("UCX_MODULES", "^cuda"), "UCX_MODULES");
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn a_ucx_installed_without_cuda_modules_refuses_device_buffers() {
    let sender = Role::new(async |parent, ()| {
        let context = Link::Tcp.context();
        parent.tell(context.ucx().path());
        assert!(!context.ucx().supports_cuda());
        let endpoint = parent.connect(&context).await;
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("libuct_cuda"));
        assert_refuses_device_buffers(&endpoint, "a UCX built with CUDA").await;
        parent.meet().await;
    });
    run(async {
        let context = Link::Tcp.context();
        let prefix = copy_without_cuda(context.ucx().path().parent().unwrap());
        // UCX also looks for modules under the prefix that it was built for.
        let sender = sender.env("UCX_MODULE_DIR", prefix.path().join("lib/ucx"));
        let peer = sender.env("LIBUCX_DIR", prefix.path()).spawn(());
        assert!(Path::new(&peer.hear::<String>().await).starts_with(&prefix));
        let endpoint = peer.accept(&context).await;
        assert_usable(&endpoint).await;
        peer.meet().await;
        peer.join().await;
    });
}

/// A prefix with the UCX whose libraries are in `original`, but for its CUDA modules.
fn copy_without_cuda(original: &Path) -> TempDir {
    let prefix = tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for folder in ["", "ucx"] {
        let copy = prefix.path().join("lib").join(folder);
        fs::create_dir(&copy).unwrap();
        for file in fs::read_dir(original.join(folder)).unwrap().map(Result::unwrap) {
            let name = file.file_name().into_string().unwrap();
            if name.starts_with("libuc") && name.ends_with(".so.0") && !name.contains("cuda") {
                fs::copy(file.path(), copy.join(name)).unwrap();
            }
        }
    }
    prefix
}

fn refuses_device_buffers(pair: Pair, cause: &str) {
    pair.only(Link::Tcp).run(
        async |here| assert_usable(&here.endpoint).await,
        async |there| assert_refuses_device_buffers(&there.endpoint, cause).await,
    );
}

async fn assert_refuses_device_buffers(endpoint: &Endpoint, cause: &str) {
    assert_eq!(endpoint.transports().device(), None);
    let stream = CudaContext::new(0).unwrap().default_stream();
    let slice = stream.clone_htod(&pattern(1, MIB)).unwrap();
    let error = endpoint.send(TAG, slice).await.unwrap_err();
    assert_error(error.error(), ErrorKind::Unsupported, &[cause]);
    assert_pattern(&stream.clone_dtoh(&error.into_buffer().unwrap()).unwrap(), 1, MIB);
    assert_usable(endpoint).await;
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn memory_from_before_ucx_loaded_is_recognised_with_the_type_cache_on() {
    let early = Role::new(async |parent, link: Link| {
        let pool = ucx_comm::DevicePool::new(0, Default::default()).unwrap();
        let gpu = Gpu { pool, stream: CudaContext::new(0).unwrap().default_stream() };
        let frames = Kind::DEVICE.map(|kind| gpu.frame(kind, 1, 10 * MIB));

        let endpoint = parent.connect(&link.context()).await;
        for frame in frames {
            endpoint.send(TAG, frame).await.unwrap();
            assert_pattern(&gpu.recv_into(&endpoint, Kind::Pool, 10 * MIB).await, 1, 10 * MIB);
        }
        endpoint.close().await.unwrap();
    });
    for link in Link::all() {
        run(async {
            let (context, peer) = (link.context(), early.env("UCX_MEMTYPE_CACHE", "y").spawn(link));
            let side = Side { endpoint: peer.accept(&context).await, context, link, peer };
            echo(&side).await;
            side.peer.join().await;
        });
    }
}
