//! UCX's C declarations, and a loader that finds UCX at run time.
//!
//! Building needs no UCX. [`load`] returns the table of functions; everything else keeps its C
//! name. This crate serves `ucx-comm`, which pins its exact version.

#![allow(unsafe_code)]

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
#[allow(missing_docs, missing_debug_implementations)]
#[rustfmt::skip]
mod bindings;
mod load;
mod search;

pub use bindings::*;
pub use load::{LoadError, OLDEST, Ucx, Version, load};
pub use search::{Origin, cache_dir};

use libc::{FILE, off_t, sockaddr, sockaddr_storage, socklen_t};

/// A `va_list` argument arrives as one pointer on both x86-64 and AArch64.
#[allow(non_camel_case_types)]
type __va_list_tag = std::ffi::c_void;
