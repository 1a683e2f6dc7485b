//! `lb_state` and `lb_settings`: one value each, which several threads write.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use lb_common::{Address, Settings, State};
use socket2::{Domain, Socket, Type};

use super::{
    maps::table::{Map, Table},
    options::{Options, Switch},
};

#[derive(Clone)]
pub struct Shared<T> {
    table: Table<u32, T>,
    wanted: Arc<Mutex<T>>,
}

impl Shared<Settings> {
    /// Keeps the secret by which an earlier agent's young flows were placed.
    pub fn adopt(table: Table<u32, Settings>) -> Result<Self> {
        let mut settings = table.get(&0).context("cannot read lb_settings")?;
        if settings.secret == 0 {
            settings.secret = getrandom::u64().context("cannot get random numbers")?;
        }
        Self::new(table, settings)
    }
}

impl Shared<State> {
    /// Keeps what an earlier agent's flows and maps depend on, and sets the rest from the flags.
    pub fn adopt(table: Table<u32, State>, options: &Options) -> Result<Self> {
        let old = table.get(&0).context("cannot read lb_state")?;
        let mut state = State {
            // Anything may have changed while no agent was looking.
            route_epoch: old.route_epoch.wrapping_add(1),
            netns_cookie: netns_cookie().context(
                "cannot identify the network namespace; Holdfast needs Linux 6.1 or later",
            )?,
            seed: if old.seed == 0 {
                fastrand::u32(1..)
            } else {
                old.seed
            },
            direct: (options.direct_forwarding == Switch::On).into(),
            tracing: tracing::enabled!(tracing::Level::DEBUG).into(),
            pod_networks: Zeroable::zeroed(),
            pod_masks: Zeroable::zeroed(),
            ..old
        };
        for cidr in &options.cluster_cidr {
            let is_v6 = cidr.addr().is_ipv6();
            let host_bits = u32::from(cidr.max_prefix_len() - cidr.prefix_len());
            state.pod_networks[usize::from(is_v6)] = cidr.network().into();
            state.pod_masks[usize::from(is_v6)] = Address {
                octets: (u128::MAX << host_bits).to_be_bytes(),
            };
        }
        Self::new(table, state)
    }

    /// Makes every flow look up its next hop again.
    pub fn turn_route_epoch(&self) {
        self.edit(|state| state.route_epoch = state.route_epoch.wrapping_add(1));
    }

    /// Makes every UDP flow check that its backend still serves.
    pub fn turn_udp_epoch(&self) {
        self.edit(|state| state.udp_epoch = state.udp_epoch.wrapping_add(1));
    }
}

impl<T: Pod + PartialEq> Shared<T> {
    fn new(table: Table<u32, T>, value: T) -> Result<Self> {
        table.put(&0, &value)?;
        Ok(Self {
            table,
            wanted: Arc::new(Mutex::new(value)),
        })
    }

    fn lock(&self) -> MutexGuard<'_, T> {
        self.wanted.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self) -> T {
        *self.lock()
    }

    pub fn edit(&self, edit: impl FnOnce(&mut T)) {
        let mut value = self.lock();
        edit(&mut value);
        if let Err(error) = self.table.put(&0, &value) {
            tracing::error!("cannot write {}: {error}", self.table.managed().spec.name);
        }
    }

    /// Returns 1 if it had to be repaired.
    pub fn audit(&self) -> Result<u64> {
        let value = self.lock();
        if self.table.get(&0) == Some(*value) {
            return Ok(0);
        }
        self.table.put(&0, &value)?;
        Ok(1)
    }
}

pub fn netns_cookie() -> std::io::Result<u64> {
    use std::os::fd::AsRawFd;

    let socket = Socket::new(Domain::UNIX, Type::DGRAM, None)?;
    let (mut cookie, mut length) = (0u64, size_of::<u64>() as libc::socklen_t);
    // SAFETY: `cookie` is valid for `length` bytes.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_NETNS_COOKIE,
            (&raw mut cookie).cast(),
            &raw mut length,
        )
    };
    if status == 0 {
        Ok(cookie)
    } else {
        Err(std::io::Error::last_os_error())
    }
}
