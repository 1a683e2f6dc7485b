//! An agent's pinned maps, read and changed directly: `bpftool` is too slow to time things by.

use std::fs;
use std::net::{Ipv6Addr, SocketAddr};

use aya::maps::{HashMap, Map, MapData};
use bytemuck::{cast, pod_read_unaligned};
use lb_common::{Address, Backend, Flow, FlowKey, Ipv4, SlotKey, Traffic, protocol};
use lb_tests::Node;

type Key = [u8; size_of::<SlotKey>()];
type Value = [u8; size_of::<Backend>()];

/// The map `lb_backends`.
pub struct Slots(HashMap<MapData, Key, Value>);

impl Slots {
    pub fn of(node: &Node) -> Self {
        let map = MapData::from_pin(node.agent().bpffs().join("lb_backends"));
        let map = map.and_then(|map| Map::HashMap(map).try_into());
        Self(map.expect("open lb_backends"))
    }

    /// The backend of every slot.
    pub fn backends(&self) -> impl Iterator<Item = SocketAddr> {
        self.0.iter().flatten().map(|(_, value)| {
            let backend: Backend = pod_read_unaligned(&value);
            socket_address(backend.address, backend.port)
        })
    }

    /// Deletes the slots of a frontend, behind the agent's back.
    pub fn delete(&mut self, frontend: SocketAddr) {
        let is_its = |key: &Key| {
            let key = pod_read_unaligned::<SlotKey>(key).frontend;
            socket_address(key.address, key.port) == frontend
        };
        let keys: Vec<_> = self.0.keys().flatten().filter(is_its).collect();
        assert!(!keys.is_empty(), "{frontend} has no slots");
        for key in keys {
            self.0.remove(&key).expect("delete a slot");
        }
    }
}

/// Whether `lb_traffic` has this TCP backend. The agent removes one there after its last slot.
pub fn is_backend(node: &Node, address: SocketAddr) -> bool {
    let data = MapData::from_pin(node.agent().bpffs().join("lb_traffic")).expect("open lb_traffic");
    let map = HashMap::<_, Value, [u8; size_of::<Traffic>()]>::try_from(Map::HashMap(data));
    let key = Backend::new(address.ip().into(), address.port(), protocol::TCP);
    (map.expect("a map of backends").get(&cast(key), 0)).is_ok()
}

/// How many entries one of the maps of flows has.
pub fn count_entries(node: &Node, map: &str) -> usize {
    fn count<const KEY: usize, const VALUE: usize>(map: Map) -> usize {
        let map = HashMap::<_, [u8; KEY], [u8; VALUE]>::try_from(map);
        map.expect("a map of flows").keys().count()
    }
    let data = MapData::from_pin(node.agent().bpffs().join(map)).expect("open a map");
    if map.ends_with('4') {
        count::<{ size_of::<FlowKey<Ipv4>>() }, { size_of::<Flow<Ipv4>>() }>(Map::HashMap(data))
    } else {
        count::<{ size_of::<FlowKey<Address>>() }, { size_of::<Flow<Address>>() }>(Map::HashMap(
            data,
        ))
    }
}

/// What the kernel charges for all of an agent's pinned maps, in MiB.
pub fn kernel_memory(node: &Node) -> f64 {
    let pins = fs::read_dir(node.agent().bpffs())
        .expect("list the pins")
        .flatten();
    let maps = pins.filter(|pin| pin.file_name().to_string_lossy().starts_with("lb_"));
    let bytes = maps.map(|pin| {
        let map = node.run(&format!(
            "bpftool --json map show pinned {}",
            pin.path().display()
        ));
        let map: serde_json::Value = serde_json::from_str(&map).expect("JSON from bpftool");
        map["bytes_memlock"].as_f64().expect("a map has a size")
    });
    bytes.sum::<f64>() / f64::from(1 << 20)
}

fn socket_address(address: Address, port: u16) -> SocketAddr {
    (Ipv6Addr::from(address.octets).to_canonical(), port).into()
}
