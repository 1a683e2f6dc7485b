//! Traffic by frontend, which the programs count only under `--service-metrics`.

use anyhow::Result;
use aya::maps::{MapData, PerCpuHashMap};
use lb_common::{Backend, Usage, maps};

use super::{encode, maps::Maps};
use crate::model::SocketAddress;

type Key = [u32; size_of::<Backend>() / 4];
type Value = [u64; size_of::<Usage>() / 8];

pub struct UsageMap(PerCpuHashMap<MapData, Key, Value>);

impl UsageMap {
    pub(super) fn new(maps: &Maps) -> Result<Self> {
        Ok(Self(maps.aya(maps::USAGE)?.try_into()?))
    }

    /// Calls `visit` with each address that clients have sent to and one CPU's share of its
    /// traffic. An address for which it returns false is no longer a frontend, and is forgotten.
    pub fn read(&mut self, mut visit: impl FnMut(&SocketAddress, Usage) -> bool) {
        let entries: Vec<_> = self.0.iter().flatten().collect();
        for (key, shares) in entries {
            let frontend = encode::socket_address(&bytemuck::cast(key));
            if !shares
                .iter()
                .all(|share| visit(&frontend, bytemuck::cast(*share)))
            {
                let _ = self.0.remove(&key);
            }
        }
    }
}
