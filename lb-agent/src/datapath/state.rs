//! `lb_state`, which both the main task and the interface task write.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use lb_common::{Address, State};
use socket2::{Domain, Socket, Type};

use super::{
    options::{Options, Switch},
    table::{Map, Table},
};

#[derive(Clone)]
pub struct SharedState {
    table: Table<u32, State>,
    wanted: Arc<Mutex<State>>,
}

impl SharedState {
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
            tracing: 0,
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
        table.put(&0, &state)?;
        Ok(Self {
            table,
            wanted: Arc::new(Mutex::new(state)),
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.wanted.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self) -> State {
        *self.lock()
    }

    pub fn edit(&self, edit: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        edit(&mut state);
        if let Err(error) = self.table.put(&0, &state) {
            tracing::error!("cannot write lb_state: {error}");
        }
    }

    /// Returns 1 if it had to be repaired.
    pub fn audit(&self) -> Result<u64> {
        let state = self.lock();
        if self.table.get(&0) == Some(*state) {
            return Ok(0);
        }
        self.table.put(&0, &state)?;
        Ok(1)
    }
}

fn netns_cookie() -> std::io::Result<u64> {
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
