//! The kernel's links, addresses and routes, kept current through netlink.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use anyhow::Result;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream::BoxStream};
use ipnet::IpNet;
use rtnetlink::{
    Error, Handle, MulticastGroup,
    packet_core::NetlinkPayload,
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope},
        link::{LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage},
        neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage},
        route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage},
    },
    sys::AsyncSocket,
};

use super::{host_link, rules};

/// kube-proxy's IPVS mode puts every frontend's address here. Those are not the node's own.
pub const IPVS_LINK: &str = "kube-ipvs0";
/// The bandwidth plugin makes a device named so for each pod whose sending it limits.
pub const SHAPER_PREFIX: &str = "bwp";

#[derive(Clone, Debug, Default)]
pub struct Topology {
    pub links: BTreeMap<u32, Link>,
    /// In the kernel's order for each link, so primary addresses come first.
    pub addresses: Vec<LinkAddress>,
    /// The links that carry a default route of the main table.
    pub default_routes: BTreeSet<u32>,
    /// The routers that those routes lead to.
    pub gateways: BTreeSet<Neighbour>,
    /// Some routing rule selects by the source address.
    pub has_source_rules: bool,
    /// The CNI's bandwidth plugin has run while this was watched.
    pub has_bandwidth_plugin: bool,
}

impl Topology {
    pub fn named(&self, name: &str) -> Option<(u32, &Link)> {
        let found = self.links.iter().find(|(_, link)| link.name == name);
        found.map(|(index, link)| (*index, link))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Link {
    pub name: String,
    /// The driver's kind, as `ip link add type` spells it. Empty for hardware.
    pub kind: String,
    pub is_loopback: bool,
    pub is_ethernet: bool,
    pub is_up: bool,
    pub has_carrier: bool,
    /// The kernel has acted on the carrier, which can take a second. Until then it drops what is sent.
    pub is_running: bool,
    /// Its peer or its lower device is in another network namespace.
    pub leads_elsewhere: bool,
    pub master: Option<u32>,
    pub lower: Option<u32>,
    pub mtu: u32,
    pub mac: [u8; 6],
}

impl Link {
    fn is_bandwidth_plugins(&self) -> bool {
        self.kind == "ifb" && self.name.starts_with(SHAPER_PREFIX)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkAddress {
    pub link: u32,
    pub address: IpAddr,
    pub subnet: IpNet,
    pub is_global: bool,
    /// It is not to be used for new connections, or is not known to be unique yet.
    pub is_deprecated: bool,
    /// The link had another in the subnet first. In IPv6, it is a temporary one.
    pub is_secondary: bool,
}

impl LinkAddress {
    /// Whether its subnet has no room for another host.
    pub fn is_alone(&self) -> bool {
        self.subnet.prefix_len() == self.subnet.max_prefix_len()
    }

    fn is(&self, other: &Self) -> bool {
        (self.link, self.address, self.subnet) == (other.link, other.address, other.subnet)
    }
}

pub enum Event {
    Message(Box<Message>),
    /// The kernel had more to say than the socket could hold.
    Lost,
}

/// What a run of events amounts to.
#[derive(Default)]
pub struct Changes {
    pub interfaces: bool,
    /// A cached next hop may now be wrong.
    pub next_hops: bool,
    pub came_up: Vec<u32>,
    /// Links whose TC filters have changed.
    pub filters: BTreeSet<u32>,
    pub rules: bool,
    /// An address is gone, or events were lost, which may have cost the host link routes.
    pub host_routes: bool,
    pub deleted_host_routes: Vec<RouteMessage>,
    /// Default routes or rules have changed.
    policy: bool,
}

/// A link and an address on it.
type Neighbour = (u32, IpAddr);

pub struct Watcher {
    handle: Handle,
    events: BoxStream<'static, Event>,
    topology: Topology,
    /// Most neighbour events only confirm what is known.
    neighbours: HashMap<Neighbour, Vec<u8>>,
    /// Events were lost, and no full read has succeeded since.
    is_stale: bool,
}

impl Watcher {
    /// Subscribes before it reads, so that nothing falls in between.
    pub async fn start() -> Result<Self> {
        use MulticastGroup::{
            Ipv4Ifaddr, Ipv4Route, Ipv4Rule, Ipv6Ifaddr, Ipv6Route, Ipv6Rule, Link, Neigh, Tc,
        };
        let groups = [
            Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route, Ipv4Rule, Ipv6Rule, Neigh, Tc,
        ];
        let (subscription, _, messages) = rtnetlink::new_multicast_connection(&groups)?;
        tokio::spawn(subscription);
        let events = messages.map(|(message, _)| match message.payload {
            NetlinkPayload::InnerMessage(message) => Event::Message(Box::new(message)),
            _ => Event::Lost,
        });
        let handle = connect()?;
        let topology = read(&handle).await?;
        Ok(Self {
            handle,
            events: events.boxed(),
            topology,
            neighbours: HashMap::new(),
            is_stale: false,
        })
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    pub async fn next_event(&mut self) -> Option<Event> {
        self.events.next().await
    }

    /// Applies `first` and all events that wait behind it.
    pub async fn absorb(&mut self, first: Event) -> Result<Changes> {
        let mut changes = Changes::default();
        let mut next = Some(first);
        while let Some(event) = next {
            match event {
                Event::Message(message) => self.apply(*message, &mut changes),
                Event::Lost => self.is_stale = true,
            }
            next = self.events.next().now_or_never().flatten();
        }
        let must_read = self.is_stale;
        // Stays set if a read fails, so that the next audit tries again.
        self.is_stale |= changes.policy;
        if must_read {
            let has_seen_plugin = self.topology.has_bandwidth_plugin;
            self.topology = read(&self.handle).await?;
            self.topology.has_bandwidth_plugin |= has_seen_plugin;
            self.neighbours.clear();
            changes = Changes {
                interfaces: true,
                next_hops: true,
                host_routes: true,
                filters: self.topology.links.keys().copied().collect(),
                ..changes
            };
        } else if changes.policy {
            self.topology.has_source_rules = rules::any_selects_by_source(&self.handle).await;
            (self.topology.default_routes, self.topology.gateways) =
                default_routes(&self.handle).await?;
            changes.interfaces = true;
        }
        self.is_stale = false;
        Ok(changes)
    }

    fn apply(&mut self, message: Message, changes: &mut Changes) {
        let Topology {
            links,
            addresses,
            has_bandwidth_plugin,
            ..
        } = &mut self.topology;
        match message {
            // A bridge reports its ports in messages of its own family, which say nothing of the links.
            Message::NewLink(message) | Message::DelLink(message)
                if message.header.interface_family == AddressFamily::Bridge => {}
            Message::NewLink(message) => {
                let (index, link) = (message.header.index, link(message));
                *has_bandwidth_plugin |= link.is_bandwidth_plugins();
                let old = links.insert(index, link.clone());
                changes.interfaces |= old.as_ref() != Some(&link);
                changes.next_hops |= old.as_ref().is_some_and(|old| *old != link);
                changes.came_up.extend(
                    old.filter(|old| link.has_carrier && !old.has_carrier)
                        .map(|_| index),
                );
            }
            Message::DelLink(message) => {
                let index = message.header.index;
                links.remove(&index);
                addresses.retain(|address| address.link != index);
                self.neighbours.retain(|(link, _), _| *link != index);
                (changes.interfaces, changes.next_hops) = (true, true);
            }
            Message::NewAddress(message) => {
                let Some(new) = address(&message, links) else {
                    return;
                };
                match addresses.iter_mut().find(|known| known.is(&new)) {
                    Some(known) => changes.interfaces |= std::mem::replace(known, new) != new,
                    None => {
                        addresses.push(new);
                        changes.interfaces = true;
                    }
                }
            }
            Message::DelAddress(message) => {
                let gone = address(&message, links);
                addresses.retain(|known| !gone.is_some_and(|gone| gone.is(known)));
                changes.host_routes |= gone.is_some_and(|gone| gone.is_global);
                (changes.interfaces, changes.next_hops) = (true, true);
            }
            Message::NewRoute(route) if is_in_table(&route, host_link::TABLE) => {}
            Message::DelRoute(route) if is_in_table(&route, host_link::TABLE) => {
                changes.deleted_host_routes.push(route);
            }
            Message::NewRoute(route) | Message::DelRoute(route) => {
                changes.next_hops = true;
                changes.policy |= is_default(&route);
            }
            Message::NewRule(rule) | Message::DelRule(rule) => {
                (changes.next_hops, changes.rules) = (true, true);
                changes.policy |= rule.header.src_len > 0;
            }
            Message::NewNeighbour(message) => {
                if let Some((key, Some(mac))) = neighbour(message) {
                    changes.next_hops |= self.neighbours.insert(key, mac.clone()) != Some(mac);
                }
            }
            Message::DelNeighbour(message) => {
                changes.next_hops |= neighbour(message)
                    .is_some_and(|(key, _)| self.neighbours.remove(&key).is_some());
            }
            Message::DelQueueDiscipline(message)
            | Message::NewTrafficFilter(message)
            | Message::DelTrafficFilter(message)
            | Message::DelTrafficChain(message) => {
                changes.filters.insert(message.header.index as u32);
            }
            _ => {}
        }
    }
}

/// `None` if there is no such device, for which nix gives an empty name rather than an error.
pub fn name_of(index: u32) -> Option<String> {
    let name = nix::net::if_::if_indextoname(index).ok()?;
    name.into_string().ok().filter(|name| !name.is_empty())
}

pub fn connect() -> Result<Handle> {
    let (mut connection, handle, _) = rtnetlink::new_connection()?;
    // With this, the kernel lists only the routing table that is asked for.
    (connection.socket_mut().socket_mut()).set_netlink_get_strict_chk(true)?;
    tokio::spawn(connection);
    Ok(handle)
}

pub async fn read(handle: &Handle) -> Result<Topology> {
    let links: BTreeMap<_, _> = handle
        .link()
        .get()
        .execute()
        .map_ok(|message| (message.header.index, link(message)))
        .try_collect()
        .await?;
    let addresses = handle
        .address()
        .get()
        .execute()
        .try_filter_map(async |message| Ok(address(&message, &links)))
        .try_collect()
        .await?;
    let (default_routes, gateways) = default_routes(handle).await?;
    Ok(Topology {
        has_source_rules: rules::any_selects_by_source(handle).await,
        has_bandwidth_plugin: links.values().any(Link::is_bandwidth_plugins),
        links,
        addresses,
        default_routes,
        gateways,
    })
}

/// Their links, and their routers.
async fn default_routes(handle: &Handle) -> Result<(BTreeSet<u32>, BTreeSet<Neighbour>)> {
    let (mut links, mut gateways) = (BTreeSet::new(), BTreeSet::new());
    let mut add = |index: u32, attributes: &[RouteAttribute]| {
        links.insert(index);
        gateways.extend(attributes.iter().filter_map(|attribute| match attribute {
            RouteAttribute::Gateway(RouteAddress::Inet(v4)) => Some((index, IpAddr::V4(*v4))),
            RouteAttribute::Gateway(RouteAddress::Inet6(v6)) => Some((index, IpAddr::V6(*v6))),
            _ => None,
        }));
    };
    let mut routes = routes(handle, RouteHeader::RT_TABLE_MAIN.into());
    while let Some(route) = routes.try_next().await? {
        for attribute in route.attributes.iter().filter(|_| is_default(&route)) {
            match attribute {
                RouteAttribute::Oif(index) => add(*index, &route.attributes),
                RouteAttribute::MultiPath(hops) => {
                    (hops.iter()).for_each(|hop| add(hop.interface_index, &hop.attributes));
                }
                _ => {}
            }
        }
    }
    Ok((links, gateways))
}

/// The routes of a table, in both families.
pub fn routes(handle: &Handle, table: u32) -> BoxStream<'static, Result<RouteMessage, Error>> {
    let mut filter = RouteMessage::default();
    filter.attributes.push(RouteAttribute::Table(table));
    handle.route().get(filter).execute().boxed()
}

fn is_in_table(route: &RouteMessage, table: u32) -> bool {
    route.attributes.contains(&RouteAttribute::Table(table))
}

fn is_default(route: &RouteMessage) -> bool {
    route.header.destination_prefix_length == 0 && route.header.table == RouteHeader::RT_TABLE_MAIN
}

fn link(message: LinkMessage) -> Link {
    let header = message.header;
    let mut link = Link {
        is_loopback: header.flags.contains(LinkFlags::Loopback),
        is_ethernet: header.link_layer_type == LinkLayerType::Ether,
        is_up: header.flags.contains(LinkFlags::Up),
        has_carrier: header.flags.contains(LinkFlags::LowerUp),
        is_running: header.flags.contains(LinkFlags::Running),
        ..Link::default()
    };
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::Address(mac) => link.mac = mac.try_into().unwrap_or_default(),
            LinkAttribute::Controller(master) => link.master = Some(master),
            LinkAttribute::Link(lower) => link.lower = Some(lower),
            LinkAttribute::LinkNetNsId(_) => link.leads_elsewhere = true,
            LinkAttribute::LinkInfo(infos) => {
                link.kind = infos
                    .iter()
                    .find_map(|info| {
                        if let LinkInfo::Kind(kind) = info {
                            Some(kind.to_string())
                        } else {
                            None
                        }
                    })
                    .unwrap_or_default();
            }
            _ => {}
        }
    }
    link
}

fn address(message: &AddressMessage, links: &BTreeMap<u32, Link>) -> Option<LinkAddress> {
    let header = &message.header;
    if (links.get(&header.index)).is_some_and(|link| link.name == IPVS_LINK) {
        return None;
    }
    // On a point-to-point link `Address` is the peer's, and `Local` ours.
    let (_, address) = message
        .attributes
        .iter()
        .filter_map(|attribute| match attribute {
            AddressAttribute::Local(address) => Some((0, *address)),
            AddressAttribute::Address(address) => Some((1, *address)),
            _ => None,
        })
        .min()?;
    Some(LinkAddress {
        link: header.index,
        address,
        subnet: IpNet::new(address, header.prefix_len).ok()?.trunc(),
        is_global: header.scope == AddressScope::Universe,
        is_deprecated: (header.flags)
            .intersects(AddressHeaderFlags::Deprecated | AddressHeaderFlags::Tentative),
        is_secondary: header.flags.contains(AddressHeaderFlags::Secondary),
    })
}

/// The neighbour, and its MAC address if that is known.
fn neighbour(message: NeighbourMessage) -> Option<(Neighbour, Option<Vec<u8>>)> {
    let (mut address, mut mac) = (None, None);
    for attribute in message.attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(v4)) => {
                address = Some(v4.into())
            }
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(v6)) => {
                address = Some(v6.into())
            }
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = Some(bytes),
            _ => {}
        }
    }
    Some(((message.header.ifindex, address?), mac))
}
