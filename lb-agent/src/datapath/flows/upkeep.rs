//! The thread that sweeps the flow tables, and resizes the maps that the programs write.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    os::fd::OwnedFd,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{
    Counter, Settings,
    maps::{Kind, Size},
};

use super::{FlowTables, pressure::Pressure, young::Sweeper};
use crate::datapath::{
    Fill,
    counters::Counters,
    maps::{ManagedMap, Maps},
    state::Shared,
};
use crate::problem::Problem;

const TICK: Duration = Duration::from_secs(1);
/// A burst can fill a hash map within a tick, so their room is looked at this often in each.
const LOOKS_A_TICK: u32 = 8;
const CENSUS_INTERVAL: Duration = Duration::from_secs(30);

/// What the thread has found.
#[derive(Default)]
pub struct Report {
    pub fill: Vec<Fill>,
    pub problems: Vec<Problem>,
    /// When the hash maps were last walked.
    pub census_at: Option<Instant>,
    /// The addresses to which the node's own sockets had flows there.
    pub host_destinations: BTreeSet<IpAddr>,
}

#[derive(Clone, Default)]
pub struct SharedReport(Arc<Mutex<Report>>);

impl SharedReport {
    pub fn lock(&self) -> MutexGuard<'_, Report> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Arrays have an element for each family.
struct Upkeep {
    maps: Maps,
    tables: FlowTables,
    sweeper: Sweeper,
    counters: Counters,
    settings: Shared<Settings>,
    report: SharedReport,
    pressure: Pressure,
    /// How many packets had been translated at the last sweep, and the unfinished flows it left.
    packets: Option<u64>,
    young: [usize; 2],
    /// How many flows had entered the hash maps at the last census, and the entries it found.
    promoted: u64,
    entries: [usize; 2],
    error: Option<String>,
}

/// Call it once no program of an earlier agent is attached.
pub fn spawn_upkeep(
    maps: &Maps,
    sweep: OwnedFd,
    settings: Shared<Settings>,
    report: SharedReport,
) -> Result<()> {
    let tables = FlowTables::new(maps);
    let mut upkeep = Upkeep {
        maps: maps.clone(),
        sweeper: Sweeper {
            program: sweep,
            buckets: tables.v4.young.managed().size(),
        },
        tables,
        counters: Counters::new(maps)?,
        settings,
        report,
        pressure: Pressure::default(),
        packets: None,
        young: [0; 2],
        promoted: 0,
        entries: [0; 2],
        error: None,
    };
    upkeep.publish();
    thread::Builder::new().name("flows".into()).spawn(move || {
        loop {
            upkeep.tick();
            for _ in 0..LOOKS_A_TICK {
                thread::sleep(TICK / LOOKS_A_TICK);
                if upkeep.error.is_none() && upkeep.may_need_room() {
                    // If this fails, so will the next tick, which reports it.
                    let _ = upkeep.tend_hash_maps();
                }
            }
        }
    })?;
    Ok(())
}

impl Upkeep {
    fn tick(&mut self) {
        // A failure of one job must not hold up the other.
        let error = self.sweep_young().and(self.tend_hash_maps()).err();
        let error = error.map(|error| format!("cannot maintain the flow tables: {error:#}"));
        if let Some(error) = error.as_ref().filter(|_| error != self.error) {
            tracing::error!("{error}");
        }
        self.error = error;
        self.publish();
    }

    /// Every flow starts with a packet, so a quiet node is spared the sweep.
    fn sweep_young(&mut self) -> Result<()> {
        let paths = [
            Counter::PacketXdp,
            Counter::PacketTcDirect,
            Counter::PacketTc,
        ];
        let packets = Some(paths.map(|path| self.counters.total(path)).iter().sum());
        if packets != self.packets || self.young != [0; 2] {
            (self.packets, self.young) = (packets, self.sweeper.run(false)?);
        }
        Ok(())
    }

    fn hash_maps(&self) -> [&ManagedMap; 2] {
        let FlowTables { v4, v6 } = &self.tables;
        [v4.established.managed(), v6.established.managed()]
    }

    /// Whether a hash map that can grow may be half full.
    fn may_need_room(&self) -> bool {
        let promoted = self.counters.total(Counter::Promoted);
        let added = 2 * promoted.saturating_sub(self.promoted) as usize;
        let mut maps = self.hash_maps().into_iter().zip(self.entries);
        maps.any(|(map, entries)| {
            map.size() < map.limit && entries + added > map.size() as usize / 2
        })
    }

    fn tend_hash_maps(&mut self) -> Result<()> {
        let census_at = self.report.lock().census_at;
        let is_due = census_at.is_none_or(|at| at.elapsed() >= CENSUS_INTERVAL)
            || self.error.is_some()
            || self.may_need_room();
        if !is_due {
            return Ok(());
        }
        let drained = self.drain();
        self.promoted = self.counters.total(Counter::Promoted);
        self.take_census()?;
        drained?;
        self.resize(census_at.is_none())
    }

    fn take_census(&mut self) -> Result<()> {
        let (started, mut host_destinations) = (Instant::now(), BTreeSet::new());
        self.entries = [
            self.tables.v4.remove_idle(&mut host_destinations)?,
            self.tables.v6.remove_idle(&mut host_destinations)?,
        ];
        let mut report = self.report.lock();
        (report.census_at, report.host_destinations) = (Some(started), host_destinations);
        Ok(())
    }

    /// A hash map shrinks only at the start or to its limit, and only if its flows fit with ease.
    fn resize(&self, is_start: bool) -> Result<()> {
        let flows = self.hash_maps().into_iter().zip(self.entries);
        let flows = flows.filter_map(|(map, entries)| {
            let size = map.fitting_size(entries);
            let may_shrink =
                (is_start || map.size() > map.limit) && entries <= size as usize / 4 * 3;
            (size > map.size() || (size < map.size() && may_shrink)).then_some((map, size))
        });
        let lrus = self.maps.iter().filter(|map| {
            map.spec.kind == Kind::Lru
                && !matches!(map.spec.size, Size::Retired | Size::Handoffs)
                && map.size() != map.limit
        });
        for (map, size) in flows.chain(lrus.map(|map| (&**map, map.limit))) {
            self.settings.edit(|settings| settings.is_draining = 1);
            map.resize(size)?;
        }
        self.drain()
    }

    /// Finishes every migration that is under way.
    fn drain(&self) -> Result<()> {
        if self.settings.get().is_draining == 0 {
            return Ok(());
        }
        self.tables.v4.drain_recent()?;
        self.tables.v6.drain_recent()?;
        // The caches of direct return are resized by the task that uses them.
        for map in self
            .maps
            .iter()
            .filter(|map| map.spec.size != Size::Handoffs)
        {
            map.drain_into(map, |_, _| true)?;
        }
        self.settings.edit(|settings| settings.is_draining = 0);
        Ok(())
    }

    fn publish(&mut self) {
        self.pressure.read(|counter| self.counters.total(counter));
        let established = self.hash_maps().into_iter().zip(self.entries);
        let established = established.map(|(map, entries)| Fill {
            map: map.spec.name,
            entries,
            capacity: map.limit.max(map.size()) as usize,
        });
        let young = [
            self.tables.v4.young.managed(),
            self.tables.v6.young.managed(),
        ];
        let young = young
            .into_iter()
            .zip(self.young)
            .map(|(map, entries)| Fill {
                map: map.spec.name,
                entries,
                capacity: self.sweeper.slots() as usize,
            });
        let mut report = self.report.lock();
        report.fill = established.chain(young).collect();
        report.problems = self.pressure.problems();
        report
            .problems
            .extend(self.error.as_ref().map(Problem::without_cure));
    }
}
