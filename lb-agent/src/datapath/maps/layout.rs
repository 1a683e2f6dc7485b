//! Opening the maps that an earlier agent left pinned, if this build can read them.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use aya_obj::generated::bpf_map_type::{self, *};
use lb_common::{
    LAYOUT_VERSION,
    maps::{ALL, Kind, LAYOUT, Spec, Writer},
};

use crate::datapath::{pins::Pins, sys::RawMap};

const OLDEST_LAYOUT: u32 = 1;

/// The pin of a map that is being replaced, until its entries have been copied.
pub fn previous_name(spec: &Spec) -> String {
    format!("{}_old", spec.name)
}

/// The pinned maps that outlast an agent, by the names of their pins.
pub fn open_pinned(pins: &Pins) -> Result<BTreeMap<String, RawMap>> {
    let mut pinned = BTreeMap::new();
    let mut misfit = None;
    for spec in ALL.iter().filter(|spec| spec.writer != Writer::OneBuild) {
        let reference = (
            BPF_MAP_TYPE_ARRAY_OF_MAPS,
            size_of::<u32>(),
            size_of::<u32>(),
        );
        let shapes = [spec.name.to_owned(), previous_name(spec)]
            .map(|name| (name, shape(spec)))
            .into_iter()
            .chain(spec.reference().map(|name| (name.to_owned(), reference)));
        for (name, (kind, key_size, value_size)) in shapes {
            let Some(map) = pins.open(&name)?.map(RawMap::new).transpose()? else {
                continue;
            };
            let info = map.info();
            if (info.kind, info.key_size, info.value_size)
                == (kind as u32, key_size as u32, value_size as u32)
            {
                pinned.insert(name, map);
            } else {
                misfit = Some(name);
            }
        }
    }
    let mut version = [0; size_of::<u32>()];
    let version = pinned
        .get(LAYOUT.spec.name)
        .and_then(|layout| layout.get(&0u32.to_ne_bytes(), &mut version).ok())
        .map(|()| u32::from_ne_bytes(version));
    let why = match (version, misfit) {
        (Some(OLDEST_LAYOUT..=LAYOUT_VERSION), None) => return Ok(pinned),
        (None, None) if pinned.is_empty() => return Ok(pinned),
        (Some(OLDEST_LAYOUT..=LAYOUT_VERSION) | None, Some(name)) => {
            format!("include an {name} of an unknown layout")
        }
        (Some(version), _) => format!(
            "have layout {version}, and this build reads only layouts {OLDEST_LAYOUT} to {LAYOUT_VERSION}"
        ),
        (None, None) => "have no layout version".to_owned(),
    };
    Err(anyhow!(
        "the pins in {} {why}; run the build that made them, or remove them with `lb-agent cleanup`",
        pins.folder().display()
    ))
}

/// The kernel's type of a map, and the sizes of its keys and values.
fn shape(spec: &Spec) -> (bpf_map_type, usize, usize) {
    let (key, value) = (spec.key_size, spec.value_size);
    match spec.kind {
        Kind::Array | Kind::AlignedArray => (BPF_MAP_TYPE_ARRAY, key, value),
        Kind::PerCpuArray => (BPF_MAP_TYPE_PERCPU_ARRAY, key, value),
        Kind::Hash => (BPF_MAP_TYPE_HASH, key, value),
        Kind::Lru | Kind::FixedLru => (BPF_MAP_TYPE_LRU_HASH, key, value),
        Kind::PerCpuHash => (BPF_MAP_TYPE_PERCPU_HASH, key, value),
        // The key starts with the length of its prefix.
        Kind::Trie => (BPF_MAP_TYPE_LPM_TRIE, size_of::<u32>() + key, value),
        Kind::Ring => (BPF_MAP_TYPE_RINGBUF, 0, 0),
    }
}
