//! What a stopped agent has left in the kernel. Nothing here writes, or keeps an agent from starting.

use std::{collections::BTreeMap, io, net::IpAddr, path::Path};

use anyhow::{Result, ensure};
use lb_common::{
    LAYOUT_VERSION, NodePorts,
    maps::{self, Kind, Writer},
};
use nix::net::if_::if_indextoname;

use super::{
    Fill, FlowTables, InterfaceStatus, TcStatus, XdpStatus,
    maps::{Maps, table::Map},
    network::InterfaceRole,
    pins::Pins,
    services::ServiceMaps,
};
use crate::model::{Frontend, SocketAddress};

pub struct Remains {
    pins: Pins,
    maps: Maps,
    pub frontends: BTreeMap<SocketAddress, Frontend>,
    pub fill: Vec<Fill>,
}

impl Remains {
    pub fn open(bpffs: &Path) -> Result<Self> {
        let pins = Pins::unlocked(bpffs)?;
        let maps = Maps::pinned(&pins)?;
        ensure!(
            maps.table(maps::LAYOUT).get(&0) == Some(LAYOUT_VERSION),
            "{} holds no maps of this version",
            bpffs.display()
        );
        let services = ServiceMaps::inspect(&maps)?;
        Ok(Self {
            frontends: services.frontends(),
            fill: services.fill(),
            pins,
            maps,
        })
    }

    pub fn flows(&self) -> FlowTables {
        FlowTables::new(&self.maps)
    }

    /// Whether the programs retry, as they do only while health is enforced.
    pub fn retries(&self) -> bool {
        (self.maps.table(maps::STATE).get(&0)).is_some_and(|state| state.retry != 0)
    }

    pub fn node_port_addresses(&self) -> io::Result<Vec<IpAddr>> {
        let mut open = Vec::new();
        self.maps
            .table(maps::ADDRESSES)
            .scan(&mut |address, access| {
                open.extend((access == NodePorts::ANYONE).then(|| IpAddr::from(address)));
            })?;
        open.sort_unstable();
        Ok(open)
    }

    /// The devices that exist and have our programs.
    pub fn interfaces(&self) -> io::Result<Vec<InterfaceStatus>> {
        let mut all = Vec::new();
        self.maps
            .table(maps::INTERFACES)
            .scan(&mut |index, interface| {
                let has = |pin: &str| self.pins.has(&format!("{pin}_{index}"));
                let hooks = [
                    ("link_ingress", TcStatus::Tcx),
                    ("clsact_filters", TcStatus::Clsact),
                ];
                let modes = [
                    ("link_xdp", XdpStatus::Native),
                    ("link_xdpgeneric", XdpStatus::Generic),
                ];
                let xdp = modes.into_iter().find(|(pin, _)| has(pin));
                if let Some((_, tc)) = hooks.into_iter().find(|(pin, _)| has(pin))
                    && let Some(name) = if_indextoname(index).ok().filter(|name| !name.is_empty())
                {
                    all.push(InterfaceStatus {
                        name: name.to_string_lossy().into_owned(),
                        index,
                        role: InterfaceRole::of(interface.role),
                        tc,
                        xdp: xdp.map_or(XdpStatus::Off, |(_, mode)| mode),
                        problem: None,
                    });
                }
            })?;
        all.sort_by_key(|interface| interface.index);
        Ok(all)
    }

    /// The maps that the agent writes, with a line of hexadecimal for each entry. `lb_settings` is
    /// left out, because it holds the secret that makes source ports unpredictable.
    pub fn dumps(&self) -> impl Iterator<Item = (&'static str, io::Result<String>)> {
        let is_shown = |spec: &maps::Spec| {
            spec.writer == Writer::Agent && spec.kind != Kind::Ring && spec != maps::SETTINGS.spec
        };
        let hex = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
        self.maps
            .iter()
            .filter(move |map| is_shown(map.spec))
            .map(move |map| {
                let mut text = String::new();
                let scan = |raw: &_| {
                    super::sys::RawMap::scan(raw, |key, value| {
                        text += &format!("{} {}\n", hex(key), hex(value))
                    })
                };
                (map.spec.name, map.with(scan).map(|()| text))
            })
    }
}
