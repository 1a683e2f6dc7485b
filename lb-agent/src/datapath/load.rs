//! Loading the programs over the maps that an earlier agent left pinned.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    maps::Map as AyaMap,
    programs::{Program, ProgramError},
};
use bytemuck::Pod;
use lb_common::LAYOUT_VERSION;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::{
    options::{Options, XdpMode},
    pins::Pins,
    sys::RawMap,
    table::{Map, Table},
};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/lb-ebpf"));

pub const MAP_PREFIX: &str = "lb_";
const LAYOUT: &str = "lb_layout";
/// Made anew at each start, as counters are.
const USAGE: &str = "lb_usage";
const MAX_INTERFACES: u32 = 16_384;

/// Only the agent adds to these maps, so it can copy them to resize them. The rest are written by
/// programs that run on during an upgrade, and must be shared as they are.
const RESIZABLE: [&str; 7] = [
    "lb_frontends",
    "lb_backends",
    "lb_members",
    "lb_sources",
    "lb_traffic",
    "lb_interfaces",
    "lb_addresses",
];

pub struct Loaded {
    pub ebpf: Ebpf,
    pub maps: Maps,
}

/// The maps that are pinned, by name.
pub struct Maps(BTreeMap<String, Arc<RawMap>>);

fn sizes(options: &Options) -> [(&'static str, u32); 15] {
    // A flow is two entries.
    let (flows, recent) = (2 * options.max_flows, 2 * options.max_recent_flows);
    [
        ("lb_frontends", options.max_frontends),
        ("lb_backends", options.max_backends),
        ("lb_members", options.max_backends),
        ("lb_traffic", options.max_backends),
        ("lb_sources", options.max_source_ranges),
        ("lb_interfaces", MAX_INTERFACES),
        ("lb_addresses", MAX_INTERFACES),
        ("lb_flows4", flows),
        ("lb_flows6", flows),
        ("lb_recent4", recent),
        ("lb_recent6", recent),
        ("lb_affinity", options.max_affinities),
        ("lb_connected", options.max_sockets),
        ("lb_datagrams", options.max_sockets),
        (
            USAGE,
            if options.service_metrics {
                options.max_frontends
            } else {
                1
            },
        ),
    ]
}

fn is_pinned(map: &str) -> bool {
    map.starts_with(MAP_PREFIX) && !map.starts_with("lb_scratch")
}

/// Changes nothing that is pinned or attached. Call it before any other thread is started.
pub fn load(options: &Options, pins: &Pins) -> Result<Loaded> {
    pins.remove_drafts()?;
    let pinned = open_pinned(pins)?;
    let log_level = if tracing::enabled!(tracing::Level::DEBUG) {
        aya_log::Level::Debug as u8
    } else {
        0
    };
    let mut loader = loader_without_kernel_btf()?;
    loader
        .verifier_log_level(VerifierLogLevel::DEBUG)
        .override_global(aya_log::LEVEL, &log_level, true);

    let count_usage = u8::from(options.service_metrics);
    loader.override_global("COUNT_USAGE", &count_usage, true);

    let sizes = sizes(options);
    for (name, size) in sizes {
        loader.map_max_entries(name, size);
    }
    let mut resized = Vec::new();
    for (name, map) in &pinned {
        let wanted = sizes
            .iter()
            .find(|(sized, _)| sized == name)
            .map(|(_, size)| *size);
        match wanted.filter(|&size| size != map.info().max_entries) {
            Some(size) if RESIZABLE.contains(&name.as_str()) && entries(map)? <= size => {
                resized.push((name, map));
                continue;
            }
            Some(size) => tracing::warn!(
                "{name} is in use and keeps its {} entries; the new size of {size} applies after a reboot or `lb-agent cleanup`",
                map.info().max_entries
            ),
            None => {}
        }
        loader.map_pin_path(name, pins.folder().join(name));
    }
    let mut ebpf = loader
        .load(OBJECT)
        .map_err(|error| explain("cannot create the maps", &error))?;

    let maps = Maps::of(&ebpf)?;
    for (name, old) in resized {
        copy(old, maps.raw(name)?).with_context(|| format!("cannot resize {name}"))?;
    }
    maps.audit_layout()?;
    load_programs(&mut ebpf, options)?;
    Ok(Loaded { ebpf, maps })
}

/// The programs read no kernel structures, so there is nothing to relocate. Yet aya parses the
/// kernel's BTF whenever it can open it, which takes more memory than 10,000 Services do.
fn loader_without_kernel_btf<'a>() -> Result<EbpfLoader<'a>> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, 0, hard)?;
    let loader = EbpfLoader::new();
    setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
    Ok(loader)
}

/// Loads every program over new, small maps, to see whether the kernel takes them.
pub fn load_all_detached() -> Result<Ebpf> {
    let mut loader = EbpfLoader::new();
    let mut ebpf = loader
        .btf(None)
        .override_global(aya_log::LEVEL, &0u8, true)
        .load(OBJECT)
        .map_err(|error| explain("cannot create the maps", &error))?;
    ebpf.programs_mut()
        .try_for_each(|(name, program)| load_program(name, program))?;
    Ok(ebpf)
}

/// The pinned maps that this build uses, once their layout has proved to be its own.
fn open_pinned(pins: &Pins) -> Result<BTreeMap<String, RawMap>> {
    let unknown = |why: String| {
        anyhow!(
            "the pins in {} {why}; run the build that made them, or remove them with `lb-agent cleanup`",
            pins.folder().display()
        )
    };
    let mut pinned = BTreeMap::new();
    let mut misfit = None;
    for (name, definition) in aya_obj::Object::parse(OBJECT)?
        .maps
        .into_iter()
        .filter(|(name, _)| is_pinned(name) && name != USAGE)
    {
        let Some(fd) = pins.open(&name)? else {
            continue;
        };
        let map = RawMap::new(fd)?;
        let info = map.info();
        // The kernel gives a ring buffer neither keys nor values.
        let value_size = if definition.key_size() == 0 {
            0
        } else {
            definition.value_size()
        };
        if (info.kind, info.key_size, info.value_size)
            == (definition.map_type(), definition.key_size(), value_size)
        {
            pinned.insert(name, map);
        } else {
            misfit = Some(name);
        }
    }
    let mut version = [0; size_of::<u32>()];
    let version = pinned
        .get(LAYOUT)
        .and_then(|layout| layout.get(&0u32.to_ne_bytes(), &mut version).ok())
        .map(|()| u32::from_ne_bytes(version));
    match (version, misfit) {
        (Some(LAYOUT_VERSION), None) => Ok(pinned),
        (None, None) if pinned.is_empty() => Ok(pinned),
        (Some(LAYOUT_VERSION) | None, Some(name)) => {
            Err(unknown(format!("include an {name} of an unknown layout")))
        }
        (Some(version), _) => Err(unknown(format!(
            "have layout {version}, and this build reads only layout {LAYOUT_VERSION}"
        ))),
        (None, None) => Err(unknown("have no layout version".to_owned())),
    }
}

fn entries(map: &RawMap) -> Result<u32> {
    let mut entries = 0;
    map.scan(|_, _| entries += 1)?;
    Ok(entries)
}

fn copy(from: &RawMap, to: &RawMap) -> std::io::Result<()> {
    let mut result = Ok(());
    from.scan(|key, value| {
        if result.is_ok() {
            result = to.put(key, value, 0);
        }
    })?;
    result
}

/// Verifying takes most of the time from start to serving, so the programs are verified side by
/// side, and those for devices without Ethernet only once there is such a device.
fn load_programs(ebpf: &mut Ebpf, options: &Options) -> Result<()> {
    let needed = ebpf.programs_mut().filter(|(name, _)| {
        !name.ends_with("_l3") && (*name != "lb_xdp" || options.xdp != XdpMode::Off)
    });
    std::thread::scope(|scope| {
        let loads: Vec<_> = needed
            .map(|(name, program)| scope.spawn(move || load_program(name, program)))
            .collect();
        loads.into_iter().try_for_each(|load| {
            load.join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}

/// Does nothing if the program is loaded already.
pub fn load_program(name: &str, program: &mut Program) -> Result<()> {
    let result = match program {
        _ if program.fd().is_ok() => Ok(()),
        Program::SchedClassifier(program) => program.load(),
        Program::Xdp(program) => program.load(),
        Program::CgroupSockAddr(program) => program.load(),
        Program::CgroupSock(program) => program.load(),
        _ => bail!("the program {name} is of an unexpected kind"),
    };
    result.map_err(|error| match error {
        ProgramError::LoadError { io_error, verifier_log } => {
            let log = verifier_log.to_string();
            tracing::debug!("{log}");
            let reason = log.lines().rfind(|line| !line.starts_with("processed") && !line.is_empty()).unwrap_or_default();
            anyhow!("the kernel rejected {name}: {io_error}: {reason}; Holdfast needs Linux 6.1 or later, with BPF for TC and cgroups")
        }
        error => explain(&format!("cannot load {name}"), &error),
    })
}

fn explain(what: &str, error: &(dyn std::error::Error + 'static)) -> anyhow::Error {
    let cause = anyhow::Chain::new(error).last().unwrap_or(error);
    let cure = match cause
        .downcast_ref::<std::io::Error>()
        .and_then(std::io::Error::raw_os_error)
    {
        Some(libc::EPERM | libc::EACCES) => "allow the bpf system call, outside any user namespace",
        Some(libc::ENOMEM | libc::E2BIG) => "lower the --max-* sizes or raise the memory limit",
        _ => "Holdfast needs Linux 6.1 or later, with CONFIG_BPF_SYSCALL",
    };
    anyhow!("{what}: {cause}; {cure}")
}

pub fn program_fd<'a>(ebpf: &'a Ebpf, name: &str) -> Result<BorrowedFd<'a>> {
    Ok(ebpf
        .program(name)
        .with_context(|| format!("there is no program {name}"))?
        .fd()?
        .as_fd())
}

impl Maps {
    /// The descriptors are copies: programs that load later still refer to aya's.
    fn of(ebpf: &Ebpf) -> Result<Self> {
        let mut maps = BTreeMap::new();
        for (name, map) in ebpf.maps().filter(|(name, _)| is_pinned(name)) {
            let (AyaMap::Array(data)
            | AyaMap::PerCpuArray(data)
            | AyaMap::HashMap(data)
            | AyaMap::PerCpuHashMap(data)
            | AyaMap::LruHashMap(data)
            | AyaMap::LpmTrie(data)
            | AyaMap::RingBuf(data)) = map
            else {
                bail!("the map {name} is of an unexpected kind");
            };
            maps.insert(
                name.to_owned(),
                Arc::new(RawMap::new(data.fd().as_fd().try_clone_to_owned()?)?),
            );
        }
        ensure!(
            maps.contains_key(LAYOUT),
            "the embedded programs lack {LAYOUT}"
        );
        Ok(Self(maps))
    }

    fn raw(&self, name: &str) -> Result<&Arc<RawMap>> {
        self.0
            .get(name)
            .with_context(|| format!("there is no map {name}"))
    }

    pub fn table<K: Pod, V: Pod>(&self, name: &str) -> Result<Table<K, V>> {
        Table::new(name, self.raw(name)?.clone())
    }

    /// For the kinds of map that aya reads for us.
    pub fn aya(&self, name: &str) -> Result<AyaMap> {
        Ok(AyaMap::from_map_data(aya::maps::MapData::from_fd(
            self.raw(name)?.fd().try_clone_to_owned()?,
        )?)?)
    }

    /// The layout comes first, so that a crash midway leaves no pin without it.
    fn in_pin_order(&self) -> impl Iterator<Item = (&String, &Arc<RawMap>)> {
        self.0
            .get_key_value(LAYOUT)
            .into_iter()
            .chain(self.0.iter().filter(|(name, _)| *name != LAYOUT))
    }

    pub fn pin(&self, pins: &Pins) -> Result<()> {
        self.in_pin_order()
            .try_for_each(|(name, map)| pins.put(name, map.fd()))
    }

    pub fn restore_pins(&self, pins: &Pins) -> Result<u64> {
        self.in_pin_order()
            .map(|(name, map)| pins.restore(name, map.fd()))
            .sum()
    }

    /// Writes the layout's version, and returns 1 if it was not there.
    pub fn audit_layout(&self) -> Result<u64> {
        let layout = self.table::<u32, u32>(LAYOUT)?;
        if layout.get(&0) == Some(LAYOUT_VERSION) {
            return Ok(0);
        }
        layout.put(&0, &LAYOUT_VERSION)?;
        Ok(1)
    }
}
