//! Kubernetes objects, and the places that proxies read them from.

mod apiserver;
mod etcd;
mod manifests;
mod pki;
mod service;
mod slices;

use serde_json::Value;

pub use apiserver::ControlPlane;
pub(crate) use manifests::Manifests;
pub use service::Service;
pub use slices::{Endpoint, Slices};

/// Where the proxies get their objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Real etcd, and a real kube-apiserver on each of the first so many nodes.
    ApiServers(u8),
    /// A folder of manifests, which only Holdfast can read. Such a lab is up much sooner.
    Files,
}

/// Something that can be applied and deleted.
pub trait Object {
    fn manifests(&self) -> Vec<Value>;
}

impl Object for Value {
    fn manifests(&self) -> Vec<Value> {
        vec![self.clone()]
    }
}

/// A running [`Source`].
pub(crate) enum Store {
    Api(Box<ControlPlane>),
    Files(Manifests),
}

impl Store {
    pub(crate) fn apply(&self, manifest: &Value) {
        match self {
            Self::Api(control_plane) => control_plane.apply(manifest),
            Self::Files(manifests) => manifests.apply(manifest),
        }
    }

    pub(crate) fn delete(&self, manifest: &Value) {
        match self {
            Self::Api(control_plane) => control_plane.delete(manifest),
            Self::Files(manifests) => manifests.delete(manifest),
        }
    }

    /// The flag that points a proxy at this source.
    pub(crate) fn flag(&self) -> String {
        match self {
            Self::Api(control_plane) => {
                format!("--kubeconfig={}", control_plane.kubeconfig().display())
            }
            Self::Files(manifests) => format!("--from-file={}", manifests.folder().display()),
        }
    }
}

/// The kind, namespace and name of a manifest.
fn identity(manifest: &Value) -> (&str, &str, &str) {
    let metadata = &manifest["metadata"];
    (
        manifest["kind"].as_str().expect("a manifest has a kind"),
        metadata["namespace"].as_str().unwrap_or("default"),
        metadata["name"].as_str().expect("a manifest has a name"),
    )
}
