//! Plain requests to one apiserver, for a caller that starts afresh after any failure.

use std::time::Duration;

use anyhow::{Context, ensure};
use hyper::Request;
use kube::{
    Client, Resource,
    api::{ListParams, WatchParams},
    core::Request as Collection,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::time::timeout;

use super::{
    Credentials, classify, connect,
    follower::{Failure, Server},
    http::{self, Status},
};
use crate::source::wire::Identified;

const PAGE_SIZE: u32 = 500;
/// An apiserver gives up on a request after a minute, and is asked to end a watch by then.
const SERVER_TIMEOUT_SECONDS: u32 = 60;
const TIMEOUT: Duration = Duration::from_secs(SERVER_TIMEOUT_SECONDS as u64 + 10);

#[derive(Clone)]
pub struct Connection(pub(super) Client);

/// What builds the requests for one kind of object.
pub fn collection<K: Resource<DynamicType = ()>>(namespace: Option<&str>) -> Collection {
    Collection::new(K::url_path(&(), namespace))
}

/// What a watch reports of an object.
pub enum Watched<T> {
    Applied(T),
    Deleted(T),
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: PageMetadata,
    items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageMetadata {
    resource_version: String,
    r#continue: String,
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: &'a str,
    object: &'a RawValue,
}

impl Connection {
    /// Successive values of `turn` go round the apiservers that were given.
    pub async fn open(credentials: &Credentials, turn: usize) -> Result<Self, Failure> {
        let given = credentials.given();
        let server = Server {
            url: given[turn % given.len()].clone(),
            is_learned: false,
        };
        let client = connect(credentials, &server).await;
        client.map(Self).map_err(classify)
    }

    /// Takes the request as kube-rs's builders return it.
    pub async fn call<T: DeserializeOwned>(
        &self,
        request: Result<Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<T, Failure> {
        within_timeout(async {
            let body = http::send(&self.0, request?).await?.whole().await?;
            serde_json::from_slice(&body).context("the response is not valid")
        })
        .await
    }

    /// A consistent read of the whole collection. Returns the version to watch from.
    pub async fn list<T: DeserializeOwned>(
        &self,
        collection: &Collection,
        mut take: impl FnMut(T),
    ) -> Result<String, Failure> {
        let mut params = ListParams::default().limit(PAGE_SIZE);
        loop {
            let Page { metadata, items } = self.call(collection.list(&params)).await?;
            items.into_iter().flatten().for_each(&mut take);
            if metadata.r#continue.is_empty() {
                return Ok(metadata.resource_version);
            }
            params.continue_token = Some(metadata.r#continue);
        }
    }

    /// Reports every change after `version`, in order, until something fails.
    pub async fn watch<T: DeserializeOwned>(
        &self,
        collection: &Collection,
        mut version: String,
        report: impl Fn(Watched<T>),
    ) -> Failure {
        loop {
            let watch = self.watch_once(collection, &mut version, &report);
            if let Err(failure) = within_timeout(watch).await {
                return failure;
            }
            // A server that ends each watch at once must not be asked in a tight loop.
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    async fn watch_once<T: DeserializeOwned>(
        &self,
        collection: &Collection,
        version: &mut String,
        report: impl Fn(Watched<T>),
    ) -> anyhow::Result<()> {
        // A watch from no version would start with the present, and miss deletions.
        ensure!(!version.is_empty(), "there is no resource version to watch");
        let params = WatchParams::default().timeout(SERVER_TIMEOUT_SECONDS);
        let mut response = http::send(&self.0, collection.watch(&params, version)?).await?;
        while let Some(line) = response.line().await? {
            let event: Event = serde_json::from_slice(line).context("the watch is not valid")?;
            let text = event.object.get();
            let object = || serde_json::from_str(text).context("a watched object is not valid");
            match event.r#type {
                "ERROR" => return Err(Failure::from(serde_json::from_str::<Status>(text)?).into()),
                "ADDED" | "MODIFIED" => report(Watched::Applied(object()?)),
                "DELETED" => report(Watched::Deleted(object()?)),
                _ => {}
            }
            let identified: Identified = serde_json::from_str(text)?;
            *version = identified.metadata.resource_version;
        }
        Ok(())
    }
}

async fn within_timeout<T>(work: impl Future<Output = anyhow::Result<T>>) -> Result<T, Failure> {
    let result = timeout(TIMEOUT, work).await.context("it has gone silent");
    result.flatten().map_err(classify)
}
