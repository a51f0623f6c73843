//! Anonymous files, which another process on this host opens through `/proc`.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use memmap2::MmapRaw;
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};

use crate::protocol::FileId;

/// Makes and maps an anonymous file. It has no name, so nothing is left when its users die. Only
/// the first `reserved` bytes may be touched, until more are [reserved](reserve).
pub(crate) fn create(len: usize, reserved: usize) -> io::Result<(File, FileId, MmapRaw)> {
    // Passing this limit would raise a signal, not an error.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    if limit.is_some_and(|limit| len as u64 > limit) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(rustix::fs::memfd_create("ucx-comm", flags)?);
    file.set_len(len as u64)?;
    reserve(&file, 0..reserved)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    let id = FileId { descriptor: file.as_raw_fd() as u32, inode: file.metadata()?.ino() };
    let map = MmapRaw::map_raw(&file)?;
    Ok((file, id, map))
}

/// Gives part of a file its memory, so that a lack of room cannot become a bus error later.
pub(crate) fn reserve(file: &File, range: Range<usize>) -> io::Result<()> {
    let (start, len) = (range.start as u64, range.len() as u64);
    Ok(rustix::io::retry_on_intr(|| {
        rustix::fs::fallocate(file, FallocateFlags::empty(), start, len)
    })?)
}

/// Opens a file that `process` has made, which cannot shrink under a mapping.
pub(crate) fn open(process: u32, id: FileId, write: bool) -> io::Result<File> {
    let path = format!("/proc/{process}/fd/{}", id.descriptor);
    let file = OpenOptions::new().read(true).write(write).open(path).map_err(|cause| {
        if cause.kind() != io::ErrorKind::PermissionDenied {
            return cause;
        }
        let remedy = "have each side drop its privileges only while no loan is on its way";
        io::Error::new(cause.kind(), format!("{cause}; {remedy}"))
    })?;
    if file.metadata()?.ino() != id.inode
        || !rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
    {
        return Err(io::Error::other("the descriptor names another file"));
    }
    Ok(file)
}
