//! The maps through which the programs answer ARP and NDP, and the program that sends such frames.

use std::{
    io,
    net::IpAddr,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use anyhow::{Context, Result};
use aya::maps::{MapData, RingBuf};
use bytemuck::Zeroable;
use lb_common::{Address, Announcer, Sighting, Stance, Ticks, Voice, maps};
use tokio::io::unix::AsyncFd;

use super::{
    encode,
    maps::{
        Maps,
        table::{Map, Table, reconcile},
    },
    network, rings, sys,
};

/// As many as `lb_sightings` holds, so that a flood cannot keep the reader from its other work.
const MAX_SIGHTINGS: usize = 4096;

#[derive(Clone)]
pub struct AnnouncedAddresses {
    maps: Maps,
    stances: Table<Address, u32>,
    table: Table<u32, Announcer>,
    /// What `table` should hold.
    announcer: Announcer,
    /// `lb_announce`.
    program: Arc<OwnedFd>,
}

pub struct Sightings(AsyncFd<RingBuf<MapData>>);

fn stance(is_held: bool) -> u32 {
    if is_held {
        Stance::HOLDING
    } else {
        Stance::LISTENING
    }
}

impl AnnouncedAddresses {
    pub(super) fn adopt(maps: &Maps, program: OwnedFd) -> Result<Self> {
        let table = maps.table(maps::ANNOUNCER);
        Ok(Self {
            maps: maps.clone(),
            stances: maps.table(maps::ANNOUNCED),
            announcer: table.get(&0).context("cannot read lb_announcer")?,
            table,
            program: program.into(),
        })
    }

    /// The addresses that the programs answer for.
    pub fn held(&self) -> Result<Vec<IpAddr>> {
        let mut held = Vec::new();
        let mut visit = |address: Address, stance| {
            held.extend((stance == Stance::HOLDING).then(|| IpAddr::from(address)));
        };
        (self.stances.scan(&mut visit)).context("cannot read lb_announced")?;
        Ok(held)
    }

    /// What was heard while no agent ran is out of date, and is dropped. It needs a runtime.
    pub fn sightings(&self) -> Result<Sightings> {
        let ring = RingBuf::try_from(self.maps.aya(maps::SIGHTINGS)?)?;
        let mut sightings = Sightings(rings::register(ring)?);
        sightings.take().for_each(drop);
        Ok(sightings)
    }

    /// Returns whether the programs had another link before.
    pub fn set_link(&mut self, ifindex: u32, mac: [u8; 6]) -> bool {
        let is_new = (self.announcer.ifindex, self.announcer.mac) != (ifindex, mac);
        (self.announcer.ifindex, self.announcer.mac) = (ifindex, mac);
        self.beat();
        is_new
    }

    /// Tells the programs that the agent is there to settle rival claims.
    pub fn beat(&self) {
        self.write(encode::now());
    }

    pub fn stop_heartbeat(&self) {
        self.write(Ticks::NEVER);
    }

    fn write(&self, heartbeat: Ticks) {
        let announcer = Announcer {
            heartbeat,
            ..self.announcer
        };
        if let Err(error) = self.table.put(&0, &announcer) {
            tracing::error!("cannot write lb_announcer: {error}");
        }
    }

    pub fn set(&self, address: IpAddr, is_held: bool) -> io::Result<()> {
        self.stances.put(&address.into(), &stance(is_held))
    }

    pub fn remove(&self, address: IpAddr) -> io::Result<()> {
        self.stances.delete(&address.into())
    }

    /// Makes the map hold exactly these addresses, each with whether it is held.
    pub fn audit<Stances: Iterator<Item = (IpAddr, bool)>>(
        &self,
        wanted: impl Fn() -> Stances,
    ) -> io::Result<()> {
        let entry = |(address, is_held)| (Address::from(address), stance(is_held));
        reconcile(&self.stances, || wanted().map(entry)).map(drop)
    }

    /// Sends an Ethernet frame out of the link.
    pub fn send(&self, frame: &[u8]) {
        if let Err(error) = sys::run_program(self.program.as_fd(), frame) {
            tracing::debug!("cannot run lb_announce: {error}");
        }
    }

    /// Undoes all that an earlier agent has announced.
    pub async fn end(self) -> Result<()> {
        if self.announcer.ifindex == 0 {
            return Ok(());
        }
        self.audit(std::iter::empty)
            .context("cannot empty lb_announced")?;
        network::leave_groups().await?;
        (self.table.put(&0, &Announcer::zeroed())).context("cannot write lb_announcer")
    }
}

impl Sightings {
    /// Returns when [`Self::take`] may have something.
    pub async fn wait(&mut self) {
        match self.0.readable().await {
            Ok(mut ready) => ready.clear_ready(),
            Err(_) => std::future::pending().await,
        }
    }

    /// Each is an address, the MAC address that spoke for it, and how.
    pub fn take(&mut self) -> impl Iterator<Item = (IpAddr, [u8; 6], Voice)> {
        let ring = self.0.get_mut();
        let records = std::iter::from_fn(move || {
            (ring.next()).map(|bytes| bytemuck::try_pod_read_unaligned::<Sighting>(&bytes).ok())
        });
        (records.take(MAX_SIGHTINGS).flatten())
            .filter_map(|heard| Some((heard.address.into(), heard.mac, heard.voice()?)))
    }
}
