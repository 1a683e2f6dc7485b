//! Listing and watching one kind of object.
//!
//! Objects are kept as raw JSON until each is converted on its own, so that one we cannot read
//! spoils neither its page nor the watch.

use std::{convert::Infallible, time::Duration};

use anyhow::{Context, Result};
use hyper::header::{ACCEPT, HeaderValue};
use k8s_openapi::api::{core::v1, discovery::v1::EndpointSlice};
use kube::{
    Resource as _,
    api::{GetParams, ListParams, WatchParams},
    core::Request,
};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    Sink,
    connection::{ApiError, Connection},
};
use crate::{
    model::Change,
    source::{SharedStatus, convert::Kind, wire},
};

const PROXIED: &str = "!service.kubernetes.io/service-proxy-name,!service.kubernetes.io/headless";
const PAGE_SIZE: u32 = 500;
/// Keeps an apiserver that ends every watch at once from being asked in a tight loop.
const REWATCH_GAP: Duration = Duration::from_millis(100);

pub struct Resource {
    kind: Kind,
    request: Request,
    labels: Option<String>,
    fields: Option<String>,
    /// Where a watch resumes. Empty until the first list.
    version: String,
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: PageMetadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageMetadata {
    resource_version: String,
    r#continue: String,
    remaining_item_count: usize,
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: &'a str,
    object: &'a RawValue,
}

impl Resource {
    pub fn services() -> Self {
        Self {
            labels: Some(PROXIED.into()),
            ..Self::new(Kind::Service, v1::Service::url_path(&(), None))
        }
    }

    pub fn slices() -> Self {
        Self {
            labels: Some(PROXIED.into()),
            ..Self::new(Kind::EndpointSlice, EndpointSlice::url_path(&(), None))
        }
    }

    pub fn node(name: &str) -> Self {
        Self {
            fields: Some(format!("metadata.name={name}")),
            ..Self::new(Kind::Node, nodes().url_path)
        }
    }

    fn new(kind: Kind, path: String) -> Self {
        Self {
            kind,
            request: Request::new(path),
            labels: None,
            fields: None,
            version: String::new(),
        }
    }

    pub fn has_version(&self) -> bool {
        !self.version.is_empty()
    }

    pub fn forget_version(&mut self) {
        self.version.clear();
    }

    /// A consistent read, page by page: a lagging cache could bring back what was deleted.
    pub async fn list(
        &mut self,
        connection: &Connection,
        status: &SharedStatus,
        mut found: impl FnMut(Change),
    ) -> Result<()> {
        let mut params = ListParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            ..ListParams::default()
        }
        .limit(PAGE_SIZE);
        loop {
            let body = connection
                .send(self.request.list(&params)?)
                .await?
                .whole()
                .await?;
            let page: Page = serde_json::from_slice(&body).context("the list is not valid")?;
            page.items
                .iter()
                .flatten()
                .filter_map(|object| convert(self.kind, object, status))
                .for_each(&mut found);
            if page.metadata.r#continue.is_empty() {
                self.version = page.metadata.resource_version;
                return Ok(());
            }
            params.continue_token = Some(page.metadata.r#continue);
        }
    }

    pub async fn watch(&mut self, connection: &Connection, sink: &Sink) -> Result<Infallible> {
        loop {
            let params = WatchParams {
                label_selector: self.labels.clone(),
                field_selector: self.fields.clone(),
                ..WatchParams::default()
            }
            .timeout(fastrand::u32(200..290));
            let mut reply = connection
                .send(self.request.watch(&params, &self.version)?)
                .await?;
            sink.status.succeeded();
            while let Some(line) = reply.line().await? {
                let event: Event =
                    serde_json::from_slice(line).context("the watch is not valid")?;
                if event.r#type == "ERROR" {
                    return Err(serde_json::from_str::<ApiError>(event.object.get())?.into());
                }
                let identity = identify(event.object);
                match event.r#type {
                    "ADDED" | "MODIFIED" => sink.send(self.kind, event.object).await?,
                    "DELETED" => sink.changes.send(self.kind.deletion(&identity)).await?,
                    _ => {}
                }
                if !identity.resource_version.is_empty() {
                    self.version = identity.resource_version;
                }
            }
            tokio::time::sleep(REWATCH_GAP).await;
        }
    }
}

pub fn convert(kind: Kind, object: &RawValue, status: &SharedStatus) -> Option<Change> {
    let converted = kind.convert(
        &mut serde_json::Deserializer::from_str(object.get()),
        || identify(object),
    );
    converted
        .warnings
        .iter()
        .for_each(|warning| status.skipped(warning));
    converted.change
}

fn identify(object: &RawValue) -> wire::Identity {
    serde_json::from_str::<wire::Identified>(object.get())
        .unwrap_or_default()
        .metadata
}

fn nodes() -> Request {
    Request::new(v1::Node::url_path(&(), None))
}

pub async fn get_node(connection: &Connection, name: &str) -> Result<Option<Box<RawValue>>> {
    // Any version will do, so the apiserver answers from its cache.
    match connection.send(nodes().get(name, &GetParams::any())?).await {
        Ok(reply) => Ok(Some(serde_json::from_slice(&reply.whole().await?)?)),
        Err(error) if error.downcast_ref().is_some_and(ApiError::is_not_found) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Asks for the metadata of one Node, and reads off how many remain.
pub async fn count_nodes(connection: &Connection) -> Result<usize> {
    let mut request = nodes().list(&ListParams::default().limit(1))?;
    let metadata_only =
        "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
    request
        .headers_mut()
        .insert(ACCEPT, HeaderValue::from_static(metadata_only));
    let body = connection.send(request).await?.whole().await?;
    let page: Page = serde_json::from_slice(&body).context("the list is not valid")?;
    Ok(page.items.map_or(0, |items| items.len()) + page.metadata.remaining_item_count)
}
