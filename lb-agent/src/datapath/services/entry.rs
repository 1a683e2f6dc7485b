//! One entry of `lb_frontends`, with all that hangs on it in the other maps.

use std::net::IpAddr;

use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;
use lb_common::{Backend, Frontend as Value, FrontendKey, MemberKey, SlotKey, SourceKey, protocol};

use crate::{
    datapath::encode,
    model::{Affinity, Frontend, FrontendKind, Masquerade, Pool, SocketAddress, SourceFilter},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    pub value: Value,
    pub slots: Box<[Backend]>,
    /// Members without a slot, each with its value in `lb_members`. Sorted.
    pub draining: Box<[(Backend, u32)]>,
    /// Sorted.
    pub ranges: Box<[RangeKey]>,
}

/// Key of `lb_sources`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct RangeKey {
    prefix_length: u32,
    pub range: SourceKey,
}

const KEY_BITS: u32 = 8 * size_of::<SourceKey>() as u32;

impl RangeKey {
    fn new(frontend: FrontendKey, range: &IpNet) -> Self {
        let host_bits = u32::from(range.max_prefix_len() - range.prefix_len());
        Self {
            prefix_length: KEY_BITS - host_bits,
            range: SourceKey {
                frontend,
                source: range.network().into(),
            },
        }
    }

    fn to_range(self) -> Option<IpNet> {
        let network = IpNet::from(IpAddr::from(self.range.source));
        let host_bits = u8::try_from(KEY_BITS.checked_sub(self.prefix_length)?).ok()?;
        IpNet::new(
            network.addr(),
            network.max_prefix_len().checked_sub(host_bits)?,
        )
        .ok()
    }
}

impl Entry {
    /// The frontend's entries for anyone, for inside and for peers, with their slots yet to be
    /// arranged.
    pub fn of(frontend: &Frontend) -> (Self, [Option<Self>; 2]) {
        let pooled = |pool: &Pool, value: Value| {
            let slots: Box<[_]> = pool.backends.iter().map(encode::backend).collect();
            let members = [
                (&pool.draining, MemberKey::NO_SLOT),
                (&pool.suspended, MemberKey::SUSPENDED),
            ];
            let members = members.into_iter().flat_map(|(backends, value)| {
                backends
                    .iter()
                    .map(move |backend| (encode::backend(backend), value))
            });
            let mut draining: Box<[_]> = members.collect();
            draining.sort_unstable();
            let value = Value {
                backends: slots.len() as u32,
                drop_when_empty: pool.drop_when_empty.into(),
                fail_open: pool.fail_open.into(),
                ..value
            };
            Self {
                value,
                slots,
                draining,
                ranges: Box::default(),
            }
        };
        let shared = Value {
            affinity_seconds: frontend.affinity.map_or(0, |affinity| affinity.seconds),
            affinity_group: frontend.affinity.map_or(0, |affinity| affinity.group),
            retry: frontend.retry.into(),
            spare: frontend.resets_off.into(),
            ..Value::default()
        };
        let value = Value {
            masquerade: match frontend.masquerade {
                Masquerade::Never => lb_common::Masquerade::NEVER,
                Masquerade::OffCluster => lb_common::Masquerade::OFF_CLUSTER,
                Masquerade::Always => lb_common::Masquerade::ALWAYS,
            },
            has_inside: frontend.inside.is_some().into(),
            source_ranges: frontend.sources.is_some().into(),
            node_denied: frontend
                .sources
                .as_ref()
                .is_some_and(|sources| !sources.admits_node)
                .into(),
            ..shared
        };
        let [key, ..] = encode::frontend_keys(&frontend.address);
        let mut ranges: Box<[_]> = frontend
            .sources
            .iter()
            .flat_map(|sources| &sources.ranges)
            .map(|range| RangeKey::new(key, range))
            .collect();
        ranges.sort_unstable();
        (
            Self {
                ranges,
                ..pooled(&frontend.pool, value)
            },
            [frontend.inside.as_ref(), frontend.own.as_deref()]
                .map(|pool| Some(pooled(pool?, shared))),
        )
    }

    pub fn to_frontend(
        &self,
        address: SocketAddress,
        [inside, own]: [Option<&Self>; 2],
    ) -> Frontend {
        let value = &self.value;
        let mut ranges: Vec<_> = self
            .ranges
            .iter()
            .filter_map(|range| range.to_range())
            .collect();
        ranges.sort_unstable();
        Frontend {
            address,
            kind: FrontendKind::Adopted,
            masquerade: match value.masquerade {
                lb_common::Masquerade::NEVER => Masquerade::Never,
                lb_common::Masquerade::OFF_CLUSTER => Masquerade::OffCluster,
                _ => Masquerade::Always,
            },
            affinity: (value.affinity_seconds != 0).then_some(Affinity {
                group: value.affinity_group,
                seconds: value.affinity_seconds,
            }),
            sources: (value.source_ranges != 0).then_some(SourceFilter {
                ranges,
                admits_node: value.node_denied == 0,
            }),
            retry: value.retry != 0,
            resets_off: value.spare != 0,
            pool: self.to_pool(),
            inside: inside.filter(|_| value.has_inside != 0).map(Self::to_pool),
            own: own.map(|own| own.to_pool().into()),
        }
    }

    fn to_pool(&self) -> Pool {
        let mut backends: Vec<_> = self.slots.iter().map(encode::socket_address).collect();
        backends.sort_unstable();
        backends.dedup();
        let members = |wanted| {
            let members = self.draining.iter().filter(|(_, value)| *value == wanted);
            members
                .map(|(backend, _)| encode::socket_address(backend))
                .collect()
        };
        Pool {
            backends,
            draining: members(MemberKey::NO_SLOT),
            suspended: members(MemberKey::SUSPENDED),
            drop_when_empty: self.value.drop_when_empty != 0,
            fail_open: self.value.fail_open != 0,
        }
    }

    pub fn slot(&self, &frontend: &FrontendKey, slot: usize) -> Option<(SlotKey, Backend)> {
        let key = SlotKey {
            frontend,
            slot: slot as u32,
        };
        Some((key, *self.slots.get(slot)?))
    }

    pub fn slots(&self, key: &FrontendKey) -> impl Iterator<Item = (SlotKey, Backend)> {
        (0..).map_while(|slot| self.slot(key, slot))
    }

    /// Whether anything remembers a backend of this frontend, and so must ask if it still serves.
    pub fn has_members(&self, key: &FrontendKey) -> bool {
        key.protocol == protocol::UDP || self.value.affinity_seconds != 0
    }

    pub fn members(&self, key: &FrontendKey) -> impl Iterator<Item = (MemberKey, u32)> {
        self.members_in(key, 0..self.slots.len())
    }

    /// The members in these slots, and those that have no slot.
    pub fn members_in(
        &self,
        &frontend: &FrontendKey,
        slots: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = (MemberKey, u32)> {
        let slots = self.has_members(&frontend).then_some(slots);
        let in_slots = (slots.into_iter().flatten())
            .filter_map(|slot| Some((*self.slots.get(slot)?, slot as u32)));
        in_slots
            .chain(self.draining.iter().copied())
            .map(move |(backend, slot)| (MemberKey { frontend, backend }, slot))
    }
}
