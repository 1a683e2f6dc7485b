//! Building a lab and taking it down.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread;

use ipnet::IpNet;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::cluster::{ControlPlane, Manifests, Store};
use crate::network::{Fabric, OUTSIDE};
use crate::system::{CgroupTree, Sandbox};
use crate::{Daemon, Family, Host, Node, Object, Proxy, Service, Shape, Source, Xdp};

/// How much of each log and map a failed test prints.
const REPORT_LINES: usize = 60;

/// What every node of a lab has in common.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) nodes: u8,
    pub(crate) shape: Shape,
    pub(crate) xdp: Xdp,
    pub(crate) offload: bool,
}

/// By default: three bridge nodes that run Holdfast without XDP, and one apiserver.
#[derive(Clone, Debug)]
pub struct Builder {
    settings: Settings,
    source: Source,
    apiserver_flags: Vec<&'static str>,
    proxy: Proxy,
    exceptions: BTreeMap<usize, Proxy>,
}

impl Builder {
    /// The nodes are named `master`, `worker-1`, `worker-2` and so on.
    pub fn nodes(mut self, count: u8) -> Self {
        self.settings.nodes = count;
        self
    }

    /// The proxy of every node.
    pub fn proxy(self, proxy: Proxy) -> Self {
        Self { proxy, ..self }
    }

    /// Another proxy for one node.
    pub fn proxy_on(mut self, node: usize, proxy: Proxy) -> Self {
        self.exceptions.insert(node, proxy);
        self
    }

    pub fn shape(mut self, shape: Shape) -> Self {
        self.settings.shape = shape;
        self
    }

    /// XDP leaves packets with unfinished checksums to TC, so it carries traffic only without
    /// [`offload`](Self::offload).
    pub fn xdp(mut self, xdp: Xdp) -> Self {
        self.settings.xdp = xdp;
        self
    }

    /// With offload a veth neither computes nor verifies checksums, which hides wrong ones.
    pub fn offload(mut self, on: bool) -> Self {
        self.settings.offload = on;
        self
    }

    pub fn source(self, source: Source) -> Self {
        Self { source, ..self }
    }

    /// It overrides what the lab would pass.
    pub fn apiserver_flag(mut self, flag: &'static str) -> Self {
        self.apiserver_flags.push(flag);
        self
    }

    /// Builds the lab and waits until every proxy is ready.
    pub fn start(self) -> Lab {
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).expect("read a limit");
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).expect("raise a soft limit");

        let sandbox = Sandbox::enter();
        let cgroups = CgroupTree::create();
        let fabric = Fabric::create(&cgroups.child("fabric"), &self.settings);
        let node = |index| {
            let name = if index == 0 {
                "master".to_owned()
            } else {
                format!("worker-{index}")
            };
            Node::create(&name, index, cgroups.child(&name), &fabric, self.settings)
        };
        let nodes: Vec<_> = (0..self.settings.nodes).map(node).collect();
        for node in &nodes {
            node.wait_until_reachable(&fabric.outside);
        }

        let store = match self.source {
            Source::Files => Store::Files(Manifests::create()),
            Source::ApiServers(count) => {
                let masters: Vec<&Host> =
                    nodes[..count.into()].iter().map(|node| &**node).collect();
                Store::Api(Box::new(ControlPlane::start(
                    &masters,
                    &fabric.router,
                    &self.apiserver_flags,
                )))
            }
        };
        let lab = Lab {
            shape: self.settings.shape,
            services: AtomicU16::new(0),
            store,
            nodes,
            fabric,
            _cgroups: cgroups,
            _sandbox: sandbox,
        };
        for node in &lab.nodes {
            lab.apply(&node.manifest());
        }
        for (index, node) in lab.nodes.iter().enumerate() {
            node.set_source(lab.store.flag());
            node.start_proxy(self.exceptions.get(&index).unwrap_or(&self.proxy).clone());
        }
        lab.nodes.iter().for_each(Node::wait_for_proxy);
        lab
    }
}

/// A running cluster.
///
/// Its files are visible only to the thread that started it and to threads that this one starts
/// afterwards. A thread has one lab at a time; labs of different threads are independent.
pub struct Lab {
    shape: Shape,
    services: AtomicU16,
    // Dropped in this order: processes, then their cgroups, then their files.
    store: Store,
    nodes: Vec<Node>,
    fabric: Fabric,
    _cgroups: CgroupTree,
    _sandbox: Sandbox,
}

impl Lab {
    pub fn builder() -> Builder {
        Builder {
            settings: Settings {
                nodes: 3,
                shape: Shape::Bridge,
                xdp: Xdp::Off,
                offload: true,
            },
            source: Source::ApiServers(1),
            apiserver_flags: Vec::new(),
            proxy: Proxy::holdfast(),
            exceptions: BTreeMap::new(),
        }
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Node 0 is the master.
    pub fn node(&self, index: usize) -> &Node {
        &self.nodes[index]
    }

    /// A client beyond the router.
    pub fn outside(&self) -> &Host {
        &self.fabric.outside
    }

    /// Gives the outside host sixteen more addresses, so that it can pass for many clients.
    pub fn outside_crowd(&self, family: Family) -> Vec<IpAddr> {
        let aliases = (200..216).map(|host| OUTSIDE.on_link(OUTSIDE.host(host), family));
        let add = |alias: IpNet| {
            self.outside().add_alias(alias);
            alias.addr()
        };
        aliases.map(add).collect()
    }

    /// The nodes' default gateway. It has the bridge `switch`, with a port named after each node,
    /// and the device `outside`.
    pub fn router(&self) -> &Host {
        &self.fabric.router
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The process of the apiserver on a node.
    pub fn apiserver(&self, node: usize) -> &Daemon {
        self.control_plane().apiserver(node)
    }

    pub fn control_plane(&self) -> &ControlPlane {
        match &self.store {
            Store::Api(control_plane) => control_plane,
            Store::Files(_) => panic!("this lab has no apiserver"),
        }
    }

    /// A Service with addresses of its own, not yet applied.
    pub fn service(&self, name: &str) -> Service {
        Service::new(name, self.services.fetch_add(1, Ordering::Relaxed))
    }

    /// Creates or replaces an object. The proxies learn of it a little later.
    pub fn apply(&self, object: &impl Object) {
        object
            .manifests()
            .iter()
            .for_each(|manifest| self.store.apply(manifest));
    }

    pub fn delete(&self, object: &impl Object) {
        object
            .manifests()
            .iter()
            .for_each(|manifest| self.store.delete(manifest));
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if thread::panicking() {
            for node in &self.nodes {
                eprintln!("{}", node.describe(REPORT_LINES));
            }
        }
    }
}
