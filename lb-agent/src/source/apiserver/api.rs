//! The requests that the follower asks for, in the apiserver's terms.
//!
//! Objects are kept as raw JSON until each is converted on its own, so that one we cannot read
//! spoils neither its page nor the watch. That is why this does without kube-rs's typed watcher.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hyper::{
    StatusCode,
    header::{ACCEPT, HeaderValue},
};
use k8s_openapi::api::{core::v1, discovery::v1::EndpointSlice};
use kube::{
    Client, Resource as _,
    api::{GetParams, ListParams, WatchParams},
    core::Request,
};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::timeout;

use super::{
    follower::{Failure, Reply, Topic},
    http::{self, Status},
    recorder::Recorder,
};
use crate::{
    events::{Notice, Reason},
    model::{Change, Name, NodeName},
    source::{
        SharedStatus,
        convert::{Converted, Kind},
        wire,
    },
};

const PROXIED: &str = "!service.kubernetes.io/service-proxy-name,!service.kubernetes.io/headless";
const PAGE_SIZE: u32 = 500;
/// With the interval of heartbeats, this bounds how long a silent apiserver goes unnoticed.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);
/// Priority and Fairness queues a request for at most 15 s.
const OPENING_TIMEOUT: Duration = Duration::from_secs(20);
/// An apiserver gives up on a request after a minute.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(70);

#[derive(Clone)]
pub struct Api {
    pub client: Client,
    pub own_node: NodeName,
    pub status: SharedStatus,
    pub recorder: Option<Recorder>,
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

fn collection(topic: Topic) -> (Kind, Request) {
    let (kind, path) = match topic {
        Topic::Services => (Kind::Service, v1::Service::url_path(&(), None)),
        Topic::Slices => (Kind::EndpointSlice, EndpointSlice::url_path(&(), None)),
        Topic::OwnNode => (Kind::Node, v1::Node::url_path(&(), None)),
    };
    (kind, Request::new(path))
}

impl Api {
    /// For labels, and for fields.
    fn selectors(&self, topic: Topic) -> (Option<String>, Option<String>) {
        match topic {
            Topic::OwnNode => (None, Some(format!("metadata.name={}", self.own_node))),
            _ => (Some(PROXIED.to_owned()), None),
        }
    }

    async fn fetch(&self, request: hyper::Request<Vec<u8>>, limit: Duration) -> Result<Vec<u8>> {
        let body = async { http::send(&self.client, request).await?.whole().await };
        timeout(limit, body).await.context("it has gone silent")?
    }

    /// Priority and Fairness never queues this path.
    pub async fn heartbeat(&self) -> Result<Reply> {
        let request = hyper::Request::get("/livez").body(Vec::new())?;
        self.fetch(request, HEARTBEAT_TIMEOUT)
            .await
            .map(|_| Reply::Done)
    }

    pub async fn list(&self, topic: Topic) -> Result<Reply> {
        let ((kind, collection), (label_selector, field_selector)) =
            (collection(topic), self.selectors(topic));
        let mut params = ListParams {
            label_selector,
            field_selector,
            limit: Some(PAGE_SIZE),
            ..ListParams::default()
        };
        let mut objects = Vec::new();
        loop {
            let body = self
                .fetch(collection.list(&params)?, REQUEST_TIMEOUT)
                .await?;
            let Page { metadata, items } =
                serde_json::from_slice(&body).context("the list is not valid")?;
            objects.extend(
                items
                    .iter()
                    .flatten()
                    .filter_map(|object| self.convert(kind, object)),
            );
            if metadata.r#continue.is_empty() {
                // A watch from no version would start with the present, and miss deletions.
                let version = metadata.resource_version;
                ensure!(!version.is_empty(), "the list has no resource version");
                return Ok(Reply::Listed { version, objects });
            }
            params.continue_token = Some(metadata.r#continue);
        }
    }

    /// Hands each reply but the last to `report`.
    pub async fn watch<Reported: Future<Output = ()>>(
        &self,
        (topic, version, limit): (Topic, String, Duration),
        report: impl Fn(Reply) -> Reported,
    ) -> Result<Reply> {
        let ((kind, collection), (label_selector, field_selector)) =
            (collection(topic), self.selectors(topic));
        let params = WatchParams {
            label_selector,
            field_selector,
            timeout: Some(limit.as_secs() as u32),
            ..WatchParams::default()
        };
        let opening = http::send(&self.client, collection.watch(&params, &version)?);
        let mut response = timeout(OPENING_TIMEOUT, opening)
            .await
            .context("a watch has not opened")??;
        report(Reply::Opened).await;
        while let Some(line) = response.line().await? {
            let event: Event = serde_json::from_slice(line).context("the watch is not valid")?;
            let identity = identify(event.object);
            let change = match event.r#type {
                "ERROR" => {
                    return Err(
                        Failure::from(serde_json::from_str::<Status>(event.object.get())?).into(),
                    );
                }
                "ADDED" | "MODIFIED" => self.convert(kind, event.object),
                "DELETED" => Some(kind.deletion(&identity)),
                _ => None,
            };
            let version = identity.resource_version;
            report(Reply::Event { version, change }).await;
        }
        Ok(Reply::Done)
    }

    pub async fn revision(&self, topic: Topic) -> Result<Reply> {
        let (metadata, _) = self.first_of(topic).await?;
        // A version that is no number cannot be compared.
        Ok(metadata
            .resource_version
            .parse()
            .map_or(Reply::Done, Reply::Revision))
    }

    pub async fn count_nodes(&self) -> Result<Reply> {
        let (metadata, items) = self.first_of(Topic::OwnNode).await?;
        Ok(Reply::NodeCount(items + metadata.remaining_item_count))
    }

    /// Lists the metadata of at most one object of the kind, and returns how many came.
    async fn first_of(&self, topic: Topic) -> Result<(PageMetadata, usize)> {
        let mut request = collection(topic).1.list(&ListParams::default().limit(1))?;
        let metadata_only =
            "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
        request
            .headers_mut()
            .insert(ACCEPT, HeaderValue::from_static(metadata_only));
        let body = self.fetch(request, REQUEST_TIMEOUT).await?;
        let page: Page = serde_json::from_slice(&body).context("the list is not valid")?;
        Ok((page.metadata, page.items.map_or(0, |items| items.len())))
    }

    pub async fn get_node(&self, name: &str) -> Result<Reply> {
        // Any version will do, so the apiserver answers from its cache.
        let request = collection(Topic::OwnNode).1.get(name, &GetParams::any())?;
        let body = match self.fetch(request, REQUEST_TIMEOUT).await {
            Err(error) if matches!(error.downcast_ref(), Some(Failure::Refused { code, .. }) if *code == StatusCode::NOT_FOUND) =>
            {
                return Ok(Reply::Done);
            }
            body => body?,
        };
        let node = self.convert(Kind::Node, serde_json::from_slice(&body)?);
        Ok(node.map_or(Reply::Done, Reply::Node))
    }

    fn convert(&self, kind: Kind, object: &RawValue) -> Option<Change> {
        let mut json = serde_json::Deserializer::from_str(object.get());
        let converted = kind.convert(&mut json, || identify(object));
        (converted.warnings.iter()).for_each(|warning| self.status.skipped(warning));
        if let (Kind::Service, Some(recorder)) = (kind, &self.recorder) {
            notices(&converted, object).for_each(|notice| recorder.record(notice));
        }
        converted.change
    }
}

/// What the owner of a Service should know of how it was read.
fn notices(converted: &Converted, service: &RawValue) -> impl Iterator<Item = Notice> {
    let reason = match converted.change {
        Some(_) => Reason::SettingIgnored,
        None => Reason::CannotServe,
    };
    converted.warnings.iter().map(move |warning| {
        let wire::Identity {
            namespace, name, ..
        } = identify(service);
        Notice::new(&Name::new(&namespace, &name), reason, warning)
    })
}

fn identify(object: &RawValue) -> wire::Identity {
    serde_json::from_str::<wire::Identified>(object.get())
        .unwrap_or_default()
        .metadata
}
