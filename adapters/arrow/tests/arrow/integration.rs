//! Arrow's public integration files, which other implementations wrote.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use arrow_ipc::reader::StreamReader;

use crate::logical::assert_same;
use crate::streams::{accept, open};
use crate::support::pair;

/// The others hold the same types again, compressed or in big-endian order.
const FOLDERS: [&str; 5] =
    ["0.14.1", "0.17.1", "1.0.0-littleendian", "4.0.0-shareddict", "cpp-21.0.0"];

#[test]
#[ignore = "needs UCX_COMM_TEST_ARROW_DATA, the `data` folder of apache/arrow-testing"]
fn the_integration_files_arrive() {
    pair(
        async |here| {
            let (files, mut count) = (files(), 0);
            for path in &files {
                eprintln!("{}", path.display());
                let mut received = accept(here).await;
                for expected in batches(path) {
                    assert_same(&received.recv().await.unwrap().unwrap(), &expected);
                    count += 1;
                }
                assert!(received.recv().await.unwrap().is_none());
            }
            eprintln!("{count} batches of {} files", files.len());
        },
        async |there| {
            for path in files() {
                let mut sender = open(there, true).await;
                for batch in batches(&path) {
                    sender.send(&batch).await.unwrap();
                }
                sender.finish();
            }
        },
    );
}

fn files() -> Vec<PathBuf> {
    let data = std::env::var_os("UCX_COMM_TEST_ARROW_DATA").expect("set UCX_COMM_TEST_ARROW_DATA");
    let mut files = Vec::new();
    for name in FOLDERS {
        let folder = Path::new(&data).join("arrow-ipc-stream/integration").join(name);
        let entries = fs::read_dir(&folder).unwrap_or_else(|error| panic!("{folder:?}: {error}"));
        let paths = entries.map(|entry| entry.unwrap().path());
        let streams: Vec<_> =
            paths.filter(|path| path.extension() == Some("stream".as_ref())).collect();
        assert!(!streams.is_empty(), "{folder:?} has no streams");
        files.extend(streams);
    }
    files.sort();
    files
}

/// A batch with no rows, then the file's batches, each followed by slices of it.
fn batches(path: &Path) -> Vec<RecordBatch> {
    let reader = StreamReader::try_new_buffered(File::open(path).unwrap(), None).unwrap();
    let mut batches = vec![RecordBatch::new_empty(reader.schema())];
    for batch in reader.map(Result::unwrap) {
        let rows = batch.num_rows();
        let slices = [(0, rows), (0, rows / 2), (rows / 3, rows / 2), (rows, 0)];
        batches.extend(slices.map(|(start, len)| batch.slice(start, len)));
    }
    batches
}
