//! The link through which the node's own sockets reach ClusterIPs, so that the TC programs see their
//! packets as they see a pod's.
//!
//! ```text
//! socket ── rule "iif lo" ── route ── holdfast0 ═══ holdfast1 ── lb_ingress ── backend
//! ```

use std::io;

use anyhow::{Context, Result};
use lb_common::HOST_LINK_MAC;
use rtnetlink::{
    Handle, LinkUnspec, LinkVeth,
    packet_route::{
        link::{AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoData, InfoVeth, LinkAttribute},
        route::RouteProtocol,
    },
};

use super::{
    rules,
    topology::{self, Topology},
};

/// The end that routes lead to.
pub const ROUTED_END: &str = "holdfast0";
/// The end that has our programs.
pub const HOOKED_END: &str = "holdfast1";
/// "HF" in ASCII.
pub const TABLE: u32 = 0x4846;
/// So that any reply fits. The routes limit what the node sends.
const MTU: u32 = u16::MAX as u32;
/// Network managers remove routes and rules that they do not know, but spare the kernel's.
pub const PROTOCOL: RouteProtocol = RouteProtocol::Kernel;

/// Creates the link, or else corrects it. The kernel's events then bring `topology` up to date.
pub async fn configure(netlink: &Handle, topology: &Topology) -> Result<()> {
    let end = |name| {
        LinkUnspec::new_with_name(name)
            .address(HOST_LINK_MAC.into())
            .mtu(MTU)
            .arp(false)
    };
    if topology.named(ROUTED_END).is_none() {
        let peer = InfoData::Veth(InfoVeth::Peer(end(HOOKED_END).build()));
        let mut pair = LinkVeth::new(ROUTED_END, HOOKED_END).set_info_data(peer);
        pair = pair.address(HOST_LINK_MAC.into()).mtu(MTU).arp(false);
        let added = netlink.link().add(pair.build()).execute().await;
        return ignoring(libc::EEXIST, added).context("cannot create the veth pair");
    }
    for name in [ROUTED_END, HOOKED_END] {
        if let Some((index, link)) = topology.named(name)
            && (link.is_up, link.mtu, link.mac) != (true, MTU, HOST_LINK_MAC)
        {
            // Without a link-local address it sends nothing of its own. This fails without IPv6.
            let no_address = vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)];
            let quiet = LinkAttribute::AfSpecUnspec(vec![AfSpecUnspec::Inet6(no_address)]);
            let quiet = LinkUnspec::new_with_index(index).append_extra_attribute(quiet);
            let _ = netlink.link().set(quiet.build()).execute().await;

            let changed = netlink.link().set(end(name).index(index).up().build());
            let changed = changed.execute().await.map_err(io_error);
            changed.with_context(|| format!("cannot configure {name}"))?;
        }
    }
    Ok(())
}

/// Removes the rules and the link, and with it the routes.
pub async fn remove(netlink: &Handle, topology: &Topology) -> Result<()> {
    for is_v6 in [false, true] {
        rules::remove(netlink, is_v6).await?;
    }
    let Some((index, _)) = topology.named(ROUTED_END) else {
        return Ok(());
    };
    ignoring(libc::ENODEV, netlink.link().del(index).execute().await)
        .with_context(|| format!("cannot remove {ROUTED_END}"))
}

pub async fn remove_host_link() -> Result<()> {
    let netlink = topology::connect()?;
    remove(&netlink, &topology::read(&netlink).await?).await
}

/// The result of a request for which the error number `harmless` is no failure.
pub fn ignoring(harmless: i32, result: Result<(), rtnetlink::Error>) -> io::Result<()> {
    match result.map_err(io_error) {
        Err(error) if error.raw_os_error() == Some(harmless) => Ok(()),
        result => result,
    }
}

pub fn io_error(error: rtnetlink::Error) -> io::Error {
    match error {
        rtnetlink::Error::NetlinkError(message) => message.to_io(),
        error => io::Error::other(error),
    }
}
