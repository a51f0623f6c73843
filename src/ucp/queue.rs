//! The queue through which a worker receives from a peer on this host.
//!
//! A sender indexes its peer's queue by its own settings, so both ends must have the same.

use std::fmt;

use super::capacity;
use super::settings::{self, Options, Scope, SetBy, Setting};

/// The settings that shape a queue, without their prefix, and the values that this crate chooses.
/// Each element has a segment of its own, so UCX's 256 elements take 2 MB.
pub(crate) const DIMENSIONS: [(&str, u64); 3] =
    [("FIFO_SIZE", 64), ("FIFO_ELEM_SIZE", 128), ("SEG_SIZE", 8256)];
/// Segments beyond the queue's own, for messages that arrive before their receive.
const SPARE_SEGMENTS: u64 = 16;
/// System V segments are left to others once this little room would remain in `/dev/shm`.
const AMPLE_FILE_SPACE: u64 = 64 << 20;
/// A worker that cannot get another System V segment when it needs one stalls.
const LAST_SEGMENTS: usize = 128;

/// The kind of memory that holds a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backing {
    /// It takes no descriptors, but a host has only a few thousand segments.
    SysV,
    /// Two files in `/dev/shm`, each with a descriptor.
    Posix,
}

impl Backing {
    /// In order of preference.
    pub(crate) const ALL: [Self; 2] = [Self::SysV, Self::Posix];

    /// Whether to make another queue of this kind now. If not, `fallback` is tried next.
    pub(crate) fn has_room(self, fallback: Option<Self>) -> bool {
        let (Self::SysV, Some((used, most))) = (self, capacity::segments()) else { return true };
        let elsewhere = || fallback.is_some() && capacity::shared_file_space() >= AMPLE_FILE_SPACE;
        used < most / 2 || (used + LAST_SEGMENTS < most && !elsewhere())
    }

    pub(super) fn prefix(self) -> &'static str {
        match self {
            Self::SysV => "SYSV_",
            Self::Posix => "POSIX_",
        }
    }
}

/// UCX's name for the transport.
impl fmt::Display for Backing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SysV => "sysv",
            Self::Posix => "posix",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    /// As wire versions 1 and 2 have it: one of each backing, shaped by UCX's defaults.
    Stock,
    /// With a value for each of [`DIMENSIONS`].
    Agreed(Backing, [u64; 3]),
}

impl Queue {
    /// What to set on a context whose workers are to have this queue.
    pub(crate) fn options(self, settings: &[Setting]) -> Options {
        // The crate's own shape is among the settings only to be shown.
        let shown = |setting: &Setting| setting.set_by == SetBy::Library && shapes(&setting.name);
        let applied: Vec<_> = settings.iter().filter(|setting| !shown(setting)).cloned().collect();
        let mut options = settings::to_apply(&applied, Scope::SharedMemory);
        let Self::Agreed(backing, shape) = self else { return options };

        for unused in Backing::ALL.into_iter().filter(|&other| other != backing) {
            options.retain(|(name, _)| !name.starts_with(unused.prefix()));
            for (_, transports) in options.iter_mut().filter(|(name, _)| name == "TLS") {
                let kept = transports.split(',').filter(|name| *name != unused.to_string());
                *transports = Vec::from_iter(kept).join(",");
            }
        }
        let mut set = |name, value: u64| {
            options.push((format!("{}{name}", backing.prefix()), value.to_string()));
        };
        DIMENSIONS.into_iter().zip(shape).for_each(|((name, _), value)| set(name, value));
        if users_choice(settings, "RX_BUFS_GROW").is_none() {
            set("RX_BUFS_GROW", shape[0].saturating_add(SPARE_SEGMENTS));
        }
        options
    }
}

/// What the user has set for a setting of the queue, under any of its names.
pub(crate) fn users_choice<'a>(settings: &'a [Setting], name: &str) -> Option<&'a Setting> {
    let names = ["SYSV_", "POSIX_", "MM_", ""].map(|prefix| format!("{prefix}{name}"));
    names.iter().find_map(|name| settings::users_choice(settings, &[name]))
}

/// The user's settings that shape a queue, as wire versions 1 and 2 hash them.
pub(crate) fn stock_geometry(settings: &[Setting]) -> String {
    let mut found: Vec<_> = settings
        .iter()
        .filter(|setting| setting.set_by != SetBy::Library && shapes(&setting.name))
        .map(|setting| format!("{}={}", setting.name, setting.value))
        .collect();
    found.sort();
    found.join(",")
}

fn shapes(name: &str) -> bool {
    !name.starts_with("TCP_") && (name.contains("FIFO_") || name.ends_with("SEG_SIZE"))
}
