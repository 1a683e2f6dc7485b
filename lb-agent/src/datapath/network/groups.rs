//! Membership of the solicited-node groups of announced IPv6 addresses.
//!
//! Without it, a network card or a switch that snoops MLD withholds the solicitations. A socket's
//! membership would end with the agent, so each group is an `autojoin` address of the device.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv6Addr},
    time::Duration,
};

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use rtnetlink::{
    Handle,
    packet_route::{
        AddressFamily,
        address::{AddressAttribute, AddressFlags, AddressMessage},
    },
};
use tokio::sync::watch;

use super::{host_link::ignoring, topology};
use crate::problem::Problem;

/// A device that goes down loses its addresses.
const AUDIT_INTERVAL: Duration = Duration::from_secs(5);

/// The index of a device, and a group on it.
type Membership = (u32, Ipv6Addr);

/// `None` until it is known what to keep of an earlier agent's.
pub struct Groups(watch::Sender<Option<BTreeSet<Membership>>>);

impl Groups {
    /// Changing an address can wait long for the kernel's lock, so this has a thread of its own.
    pub fn spawn() -> Result<(Self, watch::Receiver<Option<Problem>>)> {
        let (groups, wanted) = watch::channel(None);
        let (report, problem) = watch::channel(None);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        std::thread::Builder::new()
            .name("groups".into())
            .spawn(move || runtime.block_on(follow(wanted, report)))?;
        Ok((Self(groups), problem))
    }

    pub fn set(&self, ifindex: u32, groups: BTreeSet<Ipv6Addr>) {
        let wanted = Some(groups.into_iter().map(|group| (ifindex, group)).collect());
        (self.0).send_if_modified(|old| std::mem::replace(old, wanted) != *old);
    }
}

async fn follow(
    mut changes: watch::Receiver<Option<BTreeSet<Membership>>>,
    report: watch::Sender<Option<Problem>>,
) {
    let mut netlink = None;
    loop {
        let is_audit = match tokio::time::timeout(AUDIT_INTERVAL, changes.changed()).await {
            Ok(Ok(())) => false,
            Ok(Err(_)) => return,
            Err(_) => true,
        };
        let Some(wanted) = changes.borrow_and_update().clone() else {
            continue;
        };
        if is_audit && wanted.is_empty() && report.borrow().is_none() {
            continue;
        }
        let applied = async {
            let handle = netlink.take().map_or_else(topology::connect, Ok)?;
            apply(netlink.insert(handle), &wanted).await
        };
        let problem = applied.await.err().map(|error| {
            Problem::new(
                error,
                "IPv6 must be enabled on the device, and many groups need a larger net.core.optmem_max",
            )
        });
        if let Some(new) = problem.as_ref().filter(|_| problem != *report.borrow()) {
            tracing::warn!("{new}");
        }
        report.send_replace(problem);
    }
}

pub async fn leave_groups() -> Result<()> {
    apply(&topology::connect()?, &BTreeSet::new()).await
}

async fn apply(netlink: &Handle, wanted: &BTreeSet<Membership>) -> Result<()> {
    let joined = joined(netlink).await;
    let joined = joined.context("cannot list the multicast groups")?;
    for membership @ (_, group) in joined.difference(wanted) {
        let removal = netlink.address().del(message(membership)).execute();
        ignoring(libc::EADDRNOTAVAIL, removal.await)
            .with_context(|| format!("cannot leave the multicast group {group}"))?;
    }
    for membership @ &(ifindex, group) in wanted.difference(&joined) {
        let mut request = netlink.address().add(ifindex, group.into(), 128);
        *request.message_mut() = message(membership);
        // A device that has been down has lost the address, and is still a member.
        ignoring(libc::EADDRINUSE, request.execute().await)
            .with_context(|| format!("cannot join the multicast group {group}"))?;
    }
    Ok(())
}

fn message(&(ifindex, group): &Membership) -> AddressMessage {
    let mut message = AddressMessage::default();
    let header = &mut message.header;
    (header.family, header.prefix_len, header.index) = (AddressFamily::Inet6, 128, ifindex);
    message.attributes = vec![
        AddressAttribute::Address(group.into()),
        AddressAttribute::Flags(
            AddressFlags::Mcautojoin | AddressFlags::Nodad | AddressFlags::Noprefixroute,
        ),
    ];
    message
}

/// A multicast address can only be an `autojoin` one.
async fn joined(netlink: &Handle) -> Result<BTreeSet<Membership>, rtnetlink::Error> {
    let membership = |message: AddressMessage| {
        (message.attributes.iter()).find_map(|attribute| match attribute {
            AddressAttribute::Address(IpAddr::V6(group))
                if matches!(
                    group.segments(),
                    [0xff02, 0, 0, 0, 0, 1, 0xff00..=0xffff, _]
                ) =>
            {
                Some((message.header.index, *group))
            }
            _ => None,
        })
    };
    let addresses = netlink.address().get().execute();
    (addresses.try_filter_map(async |message| Ok(membership(message))))
        .try_collect()
        .await
}
