//! Generates the tables as Parquet files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::{Context as _, Result};
use datafusion::arrow::array::RecordBatchReader;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_writer::ArrowWriterOptions;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::properties::WriterProperties;
use tempfile::TempDir;
use tpchgen::generators::{
    CustomerGenerator, LineItemGenerator, NationGenerator, OrderGenerator, PartGenerator,
    PartSuppGenerator, RegionGenerator, SupplierGenerator,
};
use tpchgen_arrow::{
    CustomerArrow, LineItemArrow, NationArrow, OrderArrow, PartArrow, PartSuppArrow, RegionArrow,
    SupplierArrow,
};

use crate::options::Options;

/// Makes part `n` of `count`, counted from 1, at a scale factor.
type Generator = fn(f64, i32, i32) -> Box<dyn RecordBatchReader>;

/// Each table's name and whether it grows with the scale factor, the largest first.
const TABLES: [(&str, bool, Generator); 8] = [
    ("lineitem", true, |s, n, c| Box::new(LineItemArrow::new(LineItemGenerator::new(s, n, c)))),
    ("orders", true, |s, n, c| Box::new(OrderArrow::new(OrderGenerator::new(s, n, c)))),
    ("partsupp", true, |s, n, c| Box::new(PartSuppArrow::new(PartSuppGenerator::new(s, n, c)))),
    ("customer", true, |s, n, c| Box::new(CustomerArrow::new(CustomerGenerator::new(s, n, c)))),
    ("part", true, |s, n, c| Box::new(PartArrow::new(PartGenerator::new(s, n, c)))),
    ("supplier", true, |s, n, c| Box::new(SupplierArrow::new(SupplierGenerator::new(s, n, c)))),
    ("nation", false, |s, n, c| Box::new(NationArrow::new(NationGenerator::new(s, n, c)))),
    ("region", false, |s, n, c| Box::new(RegionArrow::new(RegionGenerator::new(s, n, c)))),
];

#[derive(Debug)]
pub struct Tables {
    folder: PathBuf,
    _temporary: Option<TempDir>,
}

impl Tables {
    /// Writes the files that are not there yet.
    pub fn generate(options: &Options) -> Result<Self> {
        let (root, temporary) = match &options.data {
            Some(root) => (std::path::absolute(root)?, None),
            None => {
                let root = TempDir::with_prefix("tpch-").context("give a folder with --data")?;
                (root.path().to_owned(), Some(root))
            }
        };
        let scale = options.scale_factor;
        let folder = root.join(format!("scale-{scale}"));
        let parts = if scale < 1.0 { 6 } else { 16 };

        let mut missing = Vec::new();
        for (name, grows, generator) in TABLES {
            let count = if grows { parts } else { 1 };
            let files = (1..=count).map(|n| (folder.join(format!("{name}/{n}.parquet")), n));
            let files = files.filter(|(path, _)| !path.exists());
            missing.extend(files.map(|(path, n)| (path, move || generator(scale, n, count))));
        }
        let progress = crate::progress_bar("tables", missing.len());
        if progress.is_hidden() && !missing.is_empty() {
            eprintln!("Generating the tables in {}", folder.display());
        }
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some((path, batches)) = missing.get(next.fetch_add(1, Ordering::Relaxed)) {
                write(path, batches()).with_context(|| {
                    format!("cannot write {}; give another folder with --data", path.display())
                })?;
                progress.inc(1);
            }
            anyhow::Ok(())
        };
        thread::scope(|scope| {
            let threads = Vec::from_iter((0..options.cores()).map(|_| scope.spawn(work)));
            threads.into_iter().try_for_each(|thread| thread.join().expect("a generator panicked"))
        })?;
        progress.finish_and_clear();
        Ok(Self { folder, _temporary: temporary })
    }

    /// Each table's name and folder.
    pub fn list(&self) -> impl Iterator<Item = (&'static str, String)> {
        TABLES.into_iter().map(|(name, ..)| (name, format!("{}/{name}/", self.folder.display())))
    }
}

/// Under another name at first, so that a run that is interrupted leaves no half file.
fn write(path: &Path, batches: Box<dyn RecordBatchReader>) -> Result<()> {
    fs::create_dir_all(path.parent().expect("the file is in its table's folder"))?;
    let partial = path.with_extension("partial");
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let options = ArrowWriterOptions::new().with_properties(properties);
    let mut writer =
        ArrowWriter::try_new_with_options(File::create(&partial)?, batches.schema(), options)?;
    for batch in batches {
        writer.write(&batch?)?;
    }
    writer.close()?;
    Ok(fs::rename(partial, path)?)
}
