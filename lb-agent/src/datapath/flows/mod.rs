//! The flow tables, seen from the agent.

mod idle;
mod list;
mod migration;
mod ownership;
mod pressure;
mod survey;
mod upkeep;
mod young;

use lb_common::{Address, Flow, FlowKey, Handoff, Ipv4, maps, young::Bucket};

pub use self::{
    list::FlowInfo,
    migration::empty_young_table,
    ownership::{is_in_conntrack, request_key},
    survey::Surveyor,
    upkeep::{SharedReport, spawn_upkeep},
};
use super::maps::{Maps, table::Table};

#[derive(Clone)]
pub struct FlowTables {
    v4: Tables<Ipv4>,
    v6: Tables<Address>,
}

#[derive(Clone)]
struct Tables<A> {
    established: Table<FlowKey<A>, Flow<A>>,
    young: Table<u32, Bucket<A>>,
    /// Where layout 1 has its young flows.
    recent: Table<FlowKey<A>, Flow<A>>,
    handoffs: Table<FlowKey<A>, Handoff<A>>,
}

impl FlowTables {
    pub(super) fn new(maps: &Maps) -> Self {
        Self {
            v4: Tables {
                established: maps.table(maps::FLOWS4),
                young: maps.table(maps::YOUNG4),
                recent: maps.table(maps::RECENT4),
                handoffs: maps.table(maps::HANDOFFS4),
            },
            v6: Tables {
                established: maps.table(maps::FLOWS6),
                young: maps.table(maps::YOUNG6),
                recent: maps.table(maps::RECENT6),
                handoffs: maps.table(maps::HANDOFFS6),
            },
        }
    }
}
