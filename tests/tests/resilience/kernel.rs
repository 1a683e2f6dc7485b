//! What the agent keeps in the kernel, in a form that can be compared.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind::NotFound;

use aya::maps::{MapError, MapInfo};
use aya::programs::loaded_programs;
use lb_tests::{SETTLE, eventually};
use serde_json::Value;

use crate::world::World;

/// One line for each pin, program and entry of the maps that the agent writes.
#[derive(Debug, PartialEq)]
pub struct Inventory(BTreeMap<String, usize>);

impl World {
    pub fn pins(&self) -> BTreeSet<String> {
        let entries = fs::read_dir(self.here().agent().bpffs())
            .into_iter()
            .flatten();
        entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect()
    }

    /// The names, by id, of the loaded programs that use this node's maps.
    pub fn programs(&self) -> BTreeMap<u32, String> {
        let bpffs = self.here().agent().bpffs();
        let maps = self.pins().into_iter().filter(|pin| pin.starts_with("lb_"));
        let maps: BTreeSet<_> = maps
            .filter_map(|pin| match MapInfo::from_pin(bpffs.join(pin)) {
                // After a resize, the agent unpins the former map as soon as it has drained it.
                Err(MapError::SyscallError(error)) if error.io_error.kind() == NotFound => None,
                map => Some(map.unwrap().id()),
            })
            .collect();
        // Programs may vanish while they are listed.
        let ours = loaded_programs().flatten().filter_map(|program| {
            let is_ours = program.map_ids().ok()??.iter().any(|id| maps.contains(id));
            is_ours.then_some((program.id(), program.name_as_str()?.to_owned()))
        });
        ours.collect()
    }

    /// Returns its index. It comes a little after the start, and with a new index after a cleanup.
    pub fn wait_for_host_link(&self) -> Value {
        eventually("the host link is attached", SETTLE, || {
            let status: Value = self.here().agent().json("status");
            let mut interfaces = status["interfaces"].as_array()?.iter();
            Some(interfaces.find(|interface| interface["role"] == "host")?["index"].clone())
        })
    }

    pub fn inventory(&self) -> Inventory {
        let host_link = self.wait_for_host_link();
        let pins = self.pins().into_iter();
        let mut lines: Vec<_> = pins
            .map(|pin| match pin.strip_suffix(&format!("_{host_link}")) {
                Some(stem) => format!("pin {stem} of the host link"),
                None => format!("pin {pin}"),
            })
            .collect();
        lines.extend(
            self.programs()
                .into_values()
                .map(|name| format!("program {name}")),
        );
        let mut add = |map: &str, describe: fn(&Value) -> String| {
            lines.extend(
                self.here()
                    .agent()
                    .dump(map)
                    .iter()
                    .map(|entry| format!("{map} {}", describe(entry))),
            );
        };
        for map in ["lb_frontends", "lb_sources", "lb_addresses"] {
            add(map, Value::to_string);
        }
        add("lb_interfaces", |entry| entry["value"].to_string());
        // Which backend has which slot depends on the order of changes, and traffic notes on traffic.
        for map in ["lb_backends", "lb_members", "lb_traffic"] {
            add(map, |entry| entry["key"].to_string());
        }
        add("lb_backends", |entry| {
            format!("{} has {}", entry["key"]["frontend"], entry["value"])
        });

        let mut counts = BTreeMap::new();
        lines
            .into_iter()
            .for_each(|line| *counts.entry(line).or_default() += 1);
        Inventory(counts)
    }

    /// The kernel frees a replaced program a little later, so this waits.
    #[track_caller]
    pub fn wait_for_inventory(&self, wanted: &Inventory) {
        eventually("the kernel holds just what it should", SETTLE, || {
            let found = self.inventory();
            let (missing, extra) = (wanted.without(&found), found.without(wanted));
            if found == *wanted {
                Ok(())
            } else {
                Err(format!("missing {missing:?}, extra {extra:?}"))
            }
        });
    }
}

impl Inventory {
    fn without(&self, other: &Self) -> Vec<&str> {
        let lines = self
            .0
            .iter()
            .filter(|&(line, count)| other.0.get(line).is_none_or(|others| others < count));
        lines.map(|(line, _)| line.as_str()).take(10).collect()
    }
}
