//! The maps of the table in `lb-common`: which pinned ones are kept, and access to each.

mod layout;
mod managed;
mod reference;
mod sizes;
pub mod table;

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, bail};
use aya::{Ebpf, EbpfLoader, maps::Map as AyaMap};
use bytemuck::Pod;
use lb_common::{
    LAYOUT_VERSION,
    maps::{ALL, Id, Kind, LAYOUT, RECENT4, RECENT6, Size, Spec, Writer, YOUNG4},
    young::REPLY_LINES_PER_BUCKET,
};

pub use self::managed::ManagedMap;
use self::{
    managed::Slots,
    reference::Reference,
    table::{Map, Table},
};
use super::{
    Repairs,
    options::Options,
    pins::Pins,
    sys::{self, RawMap},
};

pub const PIN_PREFIX: &str = "lb_";

/// The maps that an earlier agent left, and the limits that this one is to give them.
pub struct Inheritance {
    pinned: BTreeMap<String, RawMap>,
    limits: BTreeMap<&'static str, u32>,
    pins: Pins,
}

/// In the order of [`ALL`].
#[derive(Clone)]
pub struct Maps(Vec<Arc<ManagedMap>>);

/// The four arrays of the young flows' table, which are kept or replaced together.
pub fn is_young(spec: &Spec) -> bool {
    matches!(spec.size, Size::Buckets | Size::ReplyLines)
}

impl Inheritance {
    pub fn open(options: &Options, pins: &Pins) -> Result<Self> {
        let pinned = layout::open_pinned(pins)?;
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)?;
        let mut limits = BTreeMap::new();
        for spec in ALL {
            let mut limit = sizes::limit(spec, options, cpus as u32);
            if let Some(map) = pinned.get(spec.name)
                && spec.writer == Writer::Agent
                && map.info().max_entries > limit
                && let entries = map.count()?
                && entries > limit as usize
            {
                tracing::warn!(
                    "{} holds {entries} entries and keeps its size; the limit of {limit} applies at a start that finds no more than that",
                    spec.name
                );
                limit = map.info().max_entries;
            }
            limits.insert(spec.name, limit);
        }
        Ok(Self {
            pinned,
            limits,
            pins: pins.clone(),
        })
    }

    /// The same, with the young flows' table at the size that it is pinned with.
    pub fn with_young_buckets(mut self, buckets: u32) -> Self {
        for spec in ALL.iter().filter(|spec| is_young(spec)) {
            self.limits.insert(spec.name, young_size(spec, buckets));
        }
        self
    }

    /// Whether programs of layout 1 may be attached, or have left flows in their own table.
    pub fn has_retired_maps(&self) -> bool {
        [RECENT4.spec, RECENT6.spec]
            .iter()
            .any(|spec| self.pinned.contains_key(spec.name))
    }

    pub fn young_buckets(&self) -> u32 {
        self.limits[YOUNG4.spec.name]
    }

    /// The size of the young flows' table that is pinned, if all of it is.
    pub fn pinned_young_buckets(&self) -> Option<u32> {
        let size = |spec: &Spec| Some(self.pinned.get(spec.name)?.info().max_entries);
        size(YOUNG4.spec).filter(|&buckets| {
            let mut arrays = ALL.iter().filter(|spec| is_young(spec));
            arrays.all(|spec| size(spec) == Some(young_size(spec, buckets)))
        })
    }

    /// Whether the programs that are to be loaded share a map of fixed size with those attached.
    fn keeps(&self, spec: &Spec) -> bool {
        if is_young(spec) {
            return self.pinned_young_buckets() == Some(self.young_buckets());
        }
        (self.pinned.get(spec.name))
            .is_some_and(|map| map.info().max_entries == self.limits[spec.name])
    }

    /// Tells the loader which maps to open, and the sizes of those that it is to create.
    pub fn direct(&self, loader: &mut EbpfLoader) {
        for spec in ALL {
            let (name, is_kept) = match spec.reference() {
                Some(reference) => (reference, self.pinned.contains_key(reference)),
                None => {
                    loader.map_max_entries(spec.name, self.limits[spec.name]);
                    (spec.name, self.keeps(spec))
                }
            };
            if is_kept {
                loader.map_pin_path(name, self.pins.folder().join(name));
            }
        }
    }

    /// Joins what was pinned with what the loader has made of `object`. No pin changes yet.
    pub fn into_maps(mut self, ebpf: &Ebpf, object: &[u8]) -> Result<Maps> {
        let mut object = aya_obj::Object::parse(object)?;
        let features = aya::features().btf().context("the kernel lacks BTF")?;
        let btf = object.fixup_and_sanitize_btf(features)?;
        let btf = sys::load_btf(&btf.context("the programs lack BTF")?.to_bytes())?;
        let btf = Arc::new(btf);
        let maps = ALL.iter().map(|spec| {
            let reference = spec.reference();
            let reference = reference.map(|name| open_reference(name, ebpf, &object, &btf));
            let reference = reference.transpose()?;
            let slots = self.slots(spec, reference.as_ref(), ebpf);
            let slots = slots.with_context(|| format!("cannot create {}", spec.name))?;
            let (limit, pins) = (self.limits[spec.name], self.pins.clone());
            Ok(Arc::new(ManagedMap::new(
                spec, limit, reference, slots, pins,
            )))
        });
        maps.collect::<Result<_>>().map(Maps)
    }

    fn slots(&mut self, spec: &Spec, reference: Option<&Reference>, ebpf: &Ebpf) -> Result<Slots> {
        let is_kept = self.keeps(spec);
        let pinned = self.pinned.remove(spec.name);
        let (current, previous) = match (reference, pinned) {
            (Some(_), pinned) if spec.size == Size::Retired => (None, pinned),
            // Programs of layout 1 hold this very map, so it is resized only after they have gone.
            (Some(_), Some(pinned)) => {
                let previous = self.pinned.remove(&layout::previous_name(spec));
                let previous = previous.filter(|map| map.info().id != pinned.info().id);
                (Some(pinned), previous)
            }
            (Some(reference), None) => {
                let size = sizes::fitting(spec, self.limits[spec.name], 0);
                (Some(reference.create(spec.name, size)?), None)
            }
            (None, pinned) => {
                let loaded = loaded_map(ebpf, spec.name)?;
                if let Some(pinned) = pinned.filter(|_| spec.kind == Kind::Trie && !is_kept) {
                    pinned.copy_to(&loaded)?;
                }
                (Some(loaded), None)
            }
        };
        Ok(Slots {
            current: current.map(Arc::new),
            previous: previous.map(Arc::new),
        })
    }
}

fn young_size(spec: &Spec, buckets: u32) -> u32 {
    match spec.size {
        Size::ReplyLines => buckets * REPLY_LINES_PER_BUCKET,
        _ => buckets,
    }
}

fn open_reference(
    name: &'static str,
    ebpf: &Ebpf,
    object: &aya_obj::Object,
    btf: &Arc<OwnedFd>,
) -> Result<Reference> {
    let definition = object.maps.get(name).and_then(aya_obj::Map::inner);
    Ok(Reference {
        name,
        array: Arc::new(loaded_map(ebpf, name)?),
        definition: definition.with_context(|| format!("{name} is no array of maps"))?,
        btf: btf.clone(),
    })
}

/// The descriptor is a copy: programs that load later still refer to aya's.
fn loaded_map(ebpf: &Ebpf, name: &str) -> Result<RawMap> {
    let Some(
        AyaMap::Array(data)
        | AyaMap::ArrayOfMaps(data)
        | AyaMap::PerCpuArray(data)
        | AyaMap::PerCpuHashMap(data)
        | AyaMap::LruHashMap(data)
        | AyaMap::LpmTrie(data)
        | AyaMap::RingBuf(data),
    ) = ebpf.map(name)
    else {
        bail!("the embedded programs lack {name}");
    };
    Ok(RawMap::new(data.fd().as_fd().try_clone_to_owned()?)?)
}

impl Maps {
    /// Those that are pinned, as they are. Reading any other fails.
    pub fn pinned(pins: &Pins) -> Result<Self> {
        let mut pinned = layout::open_pinned(pins)?;
        let open = |spec: &&'static Spec| {
            let current = pinned.remove(spec.name).map(Arc::new);
            let size = current.as_ref().map_or(0, |map| map.info().max_entries);
            let slots = Slots {
                current,
                previous: None,
            };
            Arc::new(ManagedMap::new(spec, size, None, slots, pins.clone()))
        };
        Ok(Self(ALL.iter().map(open).collect()))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<ManagedMap>> {
        self.0.iter()
    }

    pub fn get<K, V>(&self, id: Id<K, V>) -> &Arc<ManagedMap> {
        let map = self.iter().find(|map| map.spec.name == id.spec.name);
        map.expect("every id has its row in the table")
    }

    pub fn table<K: Pod, V: Pod>(&self, id: Id<K, V>) -> Table<K, V> {
        Table::new(self.get(id).clone())
    }

    /// For the kinds of map that aya reads for us.
    pub fn aya<K, V>(&self, id: Id<K, V>) -> Result<AyaMap> {
        let fd = self.get(id).with(|map| map.fd().try_clone_to_owned())?;
        Ok(AyaMap::from_map_data(aya::maps::MapData::from_fd(fd)?)?)
    }

    /// Pins the maps that `is_chosen` selects, and lets the programs reach them. The layout comes
    /// first, so that a crash midway leaves no pin that an older build would misread.
    pub fn install(&self, is_chosen: impl Fn(&Spec) -> bool) -> Result<()> {
        self.table(LAYOUT).put(&0, &LAYOUT_VERSION)?;
        self.iter()
            .filter(|map| is_chosen(map.spec))
            .try_for_each(|map| map.pin(false).and_then(|_| map.refer()).map(drop))
    }

    /// Replaces those of the agent's own maps that are larger than they need or ought to be.
    pub fn shrink(&self) -> Result<()> {
        for map in self.iter().filter(|map| map.spec.writer == Writer::Agent) {
            if map.size() > map.fitting_size(0)
                && let size = map.fitting_size(map.with(RawMap::count)?)
                && size < map.size()
            {
                map.resize(size)?;
            }
        }
        Ok(())
    }

    /// Puts back the layout's version and the pins.
    pub fn audit(&self) -> Result<Repairs> {
        let (layout, mut repairs) = (self.table(LAYOUT), Repairs::default());
        if layout.get(&0) != Some(LAYOUT_VERSION) {
            layout.put(&0, &LAYOUT_VERSION)?;
            repairs.entries += 1;
        }
        self.iter()
            .try_fold(repairs, |sum, map| Ok(sum + map.pin(true)?))
    }
}

/// Puts back the references, on a thread of its own. On Linux 6.1 even a look into an array of
/// maps waits for an RCU grace period, so a round can take longer than the time between two audits.
#[derive(Default)]
pub struct ReferenceAudit(Option<JoinHandle<Result<u64>>>);

impl ReferenceAudit {
    /// If the last round has ended, starts another and returns how many slots that one put right.
    pub fn poll(&mut self, maps: &Maps) -> Result<u64> {
        let ended = self.0.take_if(|round| round.is_finished());
        if self.0.is_none() {
            let maps = maps.0.clone();
            let round = move || maps.iter().map(|map| map.refer()).sum();
            self.0 = Some(thread::Builder::new().spawn(round)?);
        }
        ended.map_or(Ok(0), |round| round.join().expect("a panic ends the agent"))
    }
}
