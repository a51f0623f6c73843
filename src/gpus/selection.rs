//! The grammar of `CUDA_VISIBLE_DEVICES`.

use std::io;

use super::Gpu;

pub(super) fn select(
    list: &str,
    cards: &[Gpu],
    mig_instance: impl Fn(&str) -> io::Result<Option<Gpu>>,
) -> io::Result<Vec<Gpu>> {
    let mut selected = Vec::new();
    for entry in list.split(',').map(str::trim) {
        let gpu = match entry.starts_with("MIG-") {
            true => mig_instance(entry)?,
            false => card(entry, cards).cloned(),
        };
        let Some(gpu) = gpu else { break };
        if selected.contains(&gpu) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("{list:?} names GPU {} twice, which CUDA refuses; list it once", gpu.index),
            ));
        }
        selected.push(gpu);
    }
    Ok(selected)
}

fn card<'a>(entry: &str, cards: &'a [Gpu]) -> Option<&'a Gpu> {
    if !entry.starts_with("GPU-") {
        return cards.get(entry.parse::<usize>().ok()?);
    }
    let mut matches = cards.iter().filter(|card| card.uuid.starts_with(entry));
    matches.next().filter(|_| matches.next().is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_read() {
        for (list, expected) in [
            ("", ""),
            ("NoDevFiles", ""),
            ("-1", ""),
            ("2, 0", "GPU-b300 GPU-a100"),
            ("1,7,0", "GPU-a200"),
            ("0,-1,1", "GPU-a100"),
            ("0,", "GPU-a100"),
            ("GPU-a200,GPU-b", "GPU-a200 GPU-b300"),
            ("GPU-a", ""),
            ("MIG-c400", "MIG-c400"),
            ("MIG-GPU-b300/1/0,0", "MIG-c400 GPU-a100"),
            ("MIG-gone,0", ""),
        ] {
            assert_eq!(uuids(list).unwrap(), expected, "{list:?}");
        }
    }

    #[test]
    fn a_repeated_gpu_is_refused() {
        assert!(uuids("1,GPU-a2").unwrap_err().to_string().contains("names GPU 1 twice"));
    }

    fn uuids(list: &str) -> io::Result<String> {
        let cards = [(0, "GPU-a100"), (1, "GPU-a200"), (2, "GPU-b300")];
        let gpus = select(list, &cards.map(|(index, uuid)| Gpu::example(index, uuid)), |name| {
            let known = ["MIG-c400", "MIG-GPU-b300/1/0"].contains(&name);
            Ok(known.then(|| Gpu::example(2, "MIG-c400")))
        })?;
        Ok(gpus.iter().map(Gpu::uuid).collect::<Vec<_>>().join(" "))
    }
}
