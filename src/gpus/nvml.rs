//! The questions that we put to NVML.

use std::{ffi::c_ulong, io};

use nvml_wrapper::{Device, Nvml, error::NvmlError};
use rustix::thread::CpuSet;

use super::Gpu;

const WORD_BITS: usize = c_ulong::BITS as usize;

pub(super) struct Driver(Nvml);

impl Driver {
    /// Returns `None` on a host without NVIDIA's driver.
    pub(super) fn load() -> io::Result<Option<Self>> {
        match Nvml::init() {
            Ok(nvml) => Ok(Some(Self(nvml))),
            Err(
                NvmlError::LibloadingError(_)
                | NvmlError::LibraryNotFound
                | NvmlError::DriverNotLoaded,
            ) => Ok(None),
            Err(error) => Err(failed(error)),
        }
    }

    pub(super) fn gpus(&self) -> io::Result<Vec<Gpu>> {
        let mut gpus = Vec::new();
        for index in 0..self.0.device_count().map_err(failed)? {
            match self.0.device_by_index(index) {
                // A batch scheduler has given this one to another job.
                Err(NvmlError::NoPermission) => {}
                card => gpus.push(card.and_then(|card| describe(&card, &card)).map_err(failed)?),
            }
        }
        Ok(gpus)
    }

    pub(super) fn mig_instance(&self, name: &str) -> io::Result<Option<Gpu>> {
        let instance = match self.0.device_by_uuid(name) {
            Err(NvmlError::NotFound | NvmlError::InvalidArg | NvmlError::NulError(_)) => {
                return Ok(None);
            }
            instance => instance.map_err(failed)?,
        };
        let card = instance.mig_parent_device().map_err(failed)?;
        describe(&instance, &card).map(Some).map_err(failed)
    }
}

/// Describes `device`, which is `card` or a MIG instance of it.
fn describe(device: &Device<'_>, card: &Device<'_>) -> Result<Gpu, NvmlError> {
    let mask = optional(card.cpu_affinity(CpuSet::MAX_CPU / WORD_BITS))?.unwrap_or_default();
    Ok(Gpu {
        index: card.index()? as usize,
        name: device.name()?,
        uuid: device.uuid()?,
        memory: optional(device.memory_info())?.map(|memory| memory.total),
        cpus: set_bits(&mask),
        pci_address: optional(card.pci_info())?
            .map(|pci| format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device)),
    })
}

/// Containers, virtual machines and integrated GPUs each leave some questions unanswered.
fn optional<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match answer {
        Err(NvmlError::NotSupported | NvmlError::NoPermission | NvmlError::Unknown) => Ok(None),
        answer => answer.map(Some),
    }
}

fn set_bits(mask: &[c_ulong]) -> Vec<usize> {
    (0..mask.len() * WORD_BITS)
        .filter(|bit| (mask[bit / WORD_BITS] >> (bit % WORD_BITS)) & 1 == 1)
        .collect()
}

fn failed(error: NvmlError) -> io::Error {
    io::Error::other(format!("cannot list the GPUs: {error}; check that `nvidia-smi` works"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn affinity_mask_spans_words() {
        assert_eq!(set_bits(&[0b101, 0, 0b10]), [0, 2, 2 * WORD_BITS + 1]);
    }
}
