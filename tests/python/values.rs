//! Values, arrays and opaque objects, against Dask's serializers.

use bytes::Bytes;
use ucx_comm::MemoryKind::{self, Host};
use ucx_comm::dask::{Array, DType, Order, Value};

use super::memory::{contents, frame};
use super::process::with_dask;

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn plain_values_go_both_ways() {
    with_dask("comms.plain_values", Host, async |comm| {
        let value = Value::map([
            (Value::from("none"), Value::None),
            ("flag".into(), true.into()),
            ("ints".into(), Value::List(vec![i64::MIN.into(), 0.into(), u64::MAX.into()])),
            ("float".into(), 0.5.into()),
            ("text".into(), "é\0".into()),
            ("bytes".into(), Bytes::from_static(b"\xff").into()),
            (Value::List(vec!["tuple".into(), 1.into()]), Value::Map(Vec::new())),
        ]);
        comm.send(&value).await.unwrap();

        let mut received = comm.recv().await.unwrap();
        comm.send(&received).await.unwrap();
        assert_eq!(received.remove("set").unwrap()["as-list"][1].as_int(), Some(2));
        assert_eq!(format!("{received:?}"), format!("{value:?}"));
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn numpy_arrays_keep_their_layout() {
    arrays(Host);
}

pub fn arrays(memory: MemoryKind) {
    with_dask("comms.arrays", memory, async |comm| {
        let column_major = (0..24).map(|i| i % 2 * 12 + i / 2 % 3 * 4 + i / 6).collect();
        let expected: [(_, &[usize], _, Vec<i32>); 7] = [
            ("c", &[2, 3, 4], Order::C, (0..24).collect()),
            ("fortran", &[2, 3, 4], Order::Fortran, column_major),
            ("strided", &[2, 3, 2], Order::C, (0..24).step_by(2).collect()),
            ("new axis", &[1, 4], Order::C, (0..4).collect()),
            ("scalar", &[], Order::C, vec![7]),
            ("empty", &[0, 3], Order::C, vec![]),
            ("large", &[3_000_000], Order::C, (0..3_000_000).collect()),
        ];

        let received = comm.recv().await.unwrap();
        let answer = expected.map(|(name, shape, order, elements)| {
            let array = received[name].as_array();
            let array = array.unwrap_or_else(|| panic!("{name} is {:?}", received[name]));
            assert_eq!(array.dtype(), &DType::of::<i32>(), "{name}");
            assert_eq!((array.shape(), array.order(), array.kind()), (shape, order, memory));
            let bytes = bytemuck::cast_slice(&elements).to_vec();
            assert!(contents(&array.frames()[0]) == bytes, "{name} differs");
            (name, Array::new(DType::of::<i32>(), shape, order, frame(memory, bytes)).unwrap())
        });
        comm.send(&Value::map(answer)).await.unwrap();
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn every_plain_dtype_is_read_as_numpy_has_it() {
    with_dask("comms.dtypes", Host, async |comm| {
        let received = comm.recv().await.unwrap();
        assert_eq!(received.as_list().unwrap().len(), 10);
        for entry in received.as_list().unwrap() {
            let dtype = entry[2].as_array().unwrap_or_else(|| panic!("{entry:?}")).dtype();
            assert_eq!(Some(dtype.as_str()), entry[0].as_str());
            assert_eq!(Some(dtype.item_size() as i128), entry[1].as_int());
        }
        comm.send(&received).await.unwrap();
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn split_arrays_go_both_ways() {
    with_dask("comms.split_arrays", Host, async |comm| {
        let received = comm.recv().await.unwrap();
        let array = received.as_array().unwrap();
        assert_eq!(array.frames().len(), 2);
        let elements = array.to_vec::<u64>().unwrap();
        assert!(elements.into_iter().eq(0..array.shape()[0] as u64));
        comm.send(&received).await.unwrap();
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn other_objects_pass_through_unread() {
    with_dask("comms.opaque_objects", Host, async |comm| {
        let received = comm.recv().await.unwrap();
        for (name, serializer) in [
            ("objects", "dask"),
            ("records", "dask"),
            ("masked", "dask"),
            ("broadcast", "dask"),
            ("collection", ""),
            ("trap", "pickle"),
            ("graph", "pickle"),
        ] {
            let object = received[name].as_opaque();
            assert_eq!(object.map(|object| object.serializer()), Some(serializer), "{name}");
        }

        let pickle = received["trap"].as_opaque().unwrap().frames()[0].as_host().unwrap();
        comm.send(&pickle.clone().into()).await.unwrap();
        comm.send(&received).await.unwrap();
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn a_compressed_array_passes_through_unread() {
    with_dask("comms.compressed_arrays", Host, async |comm| {
        let received = comm.recv().await.unwrap();
        assert!(received.as_opaque().unwrap().frames()[0].len() < 800_000);
        comm.send(&received).await.unwrap();
    });
}
