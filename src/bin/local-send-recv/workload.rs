//! What the two sides do, and must agree on.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use ucx_comm::PeerKind;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Workload {
    /// Ascending, and never empty.
    pub sizes: Vec<usize>,
    pub n_buffers: usize,
    pub n_iter: u64,
    pub n_warmup_iter: u64,
    pub object_type: Object,
    pub reuse_alloc: bool,
    pub touch: bool,
}

impl Workload {
    /// The rounds at each size.
    ///
    /// Python makes exactly as many rounds as its flags say, so with it the checks take the place
    /// of warm-up rounds, as far as there are any.
    pub fn schedule(&self, peer: PeerKind) -> Schedule {
        let spare = self.n_warmup_iter + if peer == PeerKind::Rust { 2 } else { 0 };
        Schedule {
            check_before: spare >= 1,
            warm_up: spare.saturating_sub(2),
            timed: self.n_iter,
            check_after: spare >= 2,
        }
    }
}

/// As flags.
impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.sizes[..] {
            [min, .., max] => write!(f, "--sweep {min}..{max}")?,
            _ => self.sizes.iter().try_for_each(|size| write!(f, "-n {size}"))?,
        }
        write!(f, " -x {} -o {}", self.n_buffers, self.object_type)?;
        write!(f, " --n-iter {} --n-warmup-iter {}", self.n_iter, self.n_warmup_iter)?;
        f.write_str(if self.reuse_alloc { " --reuse-alloc" } else { "" })?;
        f.write_str(if self.touch { " --touch" } else { "" })
    }
}

/// The rounds at one size, in order. A check is an untimed round with new contents.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub check_before: bool,
    pub warm_up: u64,
    pub timed: u64,
    pub check_after: bool,
}

impl Schedule {
    pub fn rounds(self) -> u64 {
        u64::from(self.check_before) + self.warm_up + self.timed + u64::from(self.check_after)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Object {
    /// Host memory, copied (also `numpy`)
    #[value(alias = "numpy")]
    Host,
    /// Host memory, lent to a Rust peer on the same host
    Shared,
    /// A plain `CudaSlice` (also `cupy`)
    #[value(alias = "cupy")]
    Cuda,
    /// The device pool (also `rmm`)
    #[value(alias = "rmm")]
    Pool,
}

impl Object {
    pub fn is_device(self) -> bool {
        matches!(self, Self::Cuda | Self::Pool)
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no variant is skipped").get_name())
    }
}
