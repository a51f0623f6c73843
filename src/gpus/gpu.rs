/// A GPU, or a MIG instance of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    pub(super) index: usize,
    pub(super) name: String,
    pub(super) uuid: String,
    pub(super) memory: Option<u64>,
    pub(super) cpus: Vec<usize>,
    /// As sysfs spells it, such as `0000:3b:00.0`.
    pub(super) pci_address: Option<String>,
}

impl Gpu {
    /// The number that `nvidia-smi` shows. A MIG instance has that of its card.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The product name, such as `NVIDIA H100 80GB HBM3`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of GPU, such as `H100`: the part of the name that a scheduler matches on.
    pub fn model(&self) -> &str {
        self.name
            .split([' ', '-'])
            .find(|word| word.contains(|c: char| c.is_ascii_digit()))
            .unwrap_or_else(|| self.name.strip_prefix("NVIDIA ").unwrap_or(&self.name))
    }

    /// The `GPU-…` or `MIG-…` name, which means the same device in every process.
    pub fn uuid(&self) -> &str {
        &self.uuid
    }

    /// The size of its memory in bytes, if it has memory of its own.
    pub fn memory(&self) -> Option<u64> {
        self.memory
    }

    /// The CPUs nearest to it, in ascending order. Empty if the driver does not say.
    pub fn cpus(&self) -> &[usize] {
        &self.cpus
    }

    #[cfg(test)]
    pub(super) fn example(index: usize, uuid: &str) -> Self {
        let name = "NVIDIA H100 80GB HBM3".into();
        Self { index, name, uuid: uuid.into(), memory: None, cpus: Vec::new(), pci_address: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn model_is_the_first_word_with_a_digit() {
        for (name, model) in [
            ("NVIDIA H100 80GB HBM3", "H100"),
            ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "H100"),
            ("NVIDIA A100-SXM4-40GB", "A100"),
            ("Tesla V100-SXM2-16GB", "V100"),
            ("NVIDIA A10G", "A10G"),
            ("NVIDIA RTX A6000", "A6000"),
            ("NVIDIA GeForce RTX 4090", "4090"),
            ("NVIDIA TITAN V", "TITAN V"),
            ("", ""),
        ] {
            assert_eq!(Gpu { name: name.into(), ..Gpu::example(0, "") }.model(), model);
        }
    }
}
