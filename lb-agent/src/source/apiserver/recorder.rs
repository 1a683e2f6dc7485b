//! Writing Events, in a task of its own that nothing waits for.
//!
//! All nodes share one Event for each Service and reason. A node reads it first, and writes only if
//! it has news. So an incident that 5,000 nodes have seen costs etcd a few writes.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use hyper::StatusCode;
use k8s_openapi::api::core::v1;
use kube::api::{GetParams, PostParams};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::sleep_until,
};

use super::{Connection, collection, follower::Failure};
use crate::{
    events::{Details, Notice, Queue, Record, Summary},
    health::Clock,
    model::NodeName,
    source::printable,
};

const COMPONENT: &str = "holdfast";
/// The details of the message as a JSON list, so that another node can add to them.
const DETAILS_ANNOTATION: &str = "holdfast.lb/details";

#[derive(Clone)]
pub struct Recorder {
    inputs: mpsc::UnboundedSender<Input>,
    connection: watch::Sender<Option<Connection>>,
}

enum Input {
    Notice(Notice),
    NodeCount(usize),
}

impl Recorder {
    pub fn spawn(node: NodeName) -> Self {
        let ((inputs, inbox), (connection, current)) =
            (mpsc::unbounded_channel(), watch::channel(None));
        tokio::spawn(run(node, inbox, current));
        Self { inputs, connection }
    }

    pub fn record(&self, notice: Notice) {
        _ = self.inputs.send(Input::Notice(notice));
    }

    pub fn set_node_count(&self, count: usize) {
        _ = self.inputs.send(Input::NodeCount(count));
    }

    /// Events go to the apiserver that the watches use, and wait while none answers.
    pub fn set_connection(&self, connection: Option<Connection>) {
        self.connection.send_replace(connection);
    }
}

async fn run(
    node: NodeName,
    mut inbox: mpsc::UnboundedReceiver<Input>,
    connection: watch::Receiver<Option<Connection>>,
) -> Option<()> {
    let (clock, mut queue) = (Clock::start(), Queue::new(fastrand::u64(..)));
    let mut writing = JoinSet::<(Summary, Result<(), Failure>)>::new();
    let mut last_result = Ok(());
    loop {
        let due = queue.next_due();
        let wake = due.map_or_else(Instant::now, |due| clock.instant(due));
        tokio::select! {
            input = inbox.recv() => match input? {
                Input::Notice(notice) => queue.push(notice, clock.now()),
                Input::NodeCount(count) => queue.set_node_count(count, clock.now()),
            },
            Some(Ok((summary, result))) = writing.join_next() => {
                match &result {
                    Err(failure) if !is_final(failure) => queue.on_failed(summary, clock.now()),
                    _ => queue.on_sent(clock.now()),
                }
                // After a conflict with another node's write, the next turn reads that.
                if let Err(failure) = &result && result != last_result && !failure.has_status(StatusCode::CONFLICT) {
                    tracing::warn!("an Event cannot be written: {failure}");
                }
                last_result = result;
            }
            () = sleep_until(wake.into()), if due.is_some() => if let Some(summary) = queue.pop(clock.now()) {
                let at = SystemTime::now() - clock.now().since(summary.last);
                let (connection, node) = (connection.borrow().clone(), node.clone());
                writing.spawn(async move {
                    let result = write(connection, &summary, at, &node).await;
                    (summary, result)
                });
            },
        }
    }
}

async fn write(
    connection: Option<Connection>,
    summary: &Summary,
    at: SystemTime,
    node: &str,
) -> Result<(), Failure> {
    let connection = connection.ok_or(Failure::Unreachable("no apiserver answers".into()))?;
    let (namespace, name) = summary.service.parts();
    // `kubectl describe` finds Events by the object's uid, which a proxy has no other use for.
    let request = collection::<v1::Service>(Some(namespace)).get(name, &GetParams::any());
    let Some(service) = if_found(connection.call(request).await)? else {
        return Ok(());
    };
    let uid = &service["metadata"]["uid"];

    let reason: &str = summary.reason.into();
    let digest = crc32fast::hash(format!("{uid} {reason}").as_bytes());
    let event_name = format!("{name}.holdfast-{digest:08x}");
    let events = collection::<v1::Event>(Some(namespace));
    let request = events.get(&event_name, &GetParams::default());
    let stored = if_found(connection.call(request).await)?;

    let own = Record {
        last: seconds(at),
        details: summary.details.clone(),
    };
    let news = match stored.as_ref().and_then(record_of) {
        Some(told) => own.after(&told, summary.reason, seconds(SystemTime::now())),
        None => Some(own),
    };
    let Some(record) = news else {
        return Ok(());
    };
    let last = UNIX_EPOCH + Duration::from_secs(record.last);
    let last = humantime::format_rfc3339_seconds(last).to_string();
    let mut event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {
            "namespace": namespace,
            "name": event_name,
            "annotations": { DETAILS_ANNOTATION: json!(record.details).to_string() },
        },
        "involvedObject": {
            "apiVersion": "v1",
            "kind": "Service",
            "namespace": namespace,
            "name": name,
            "uid": uid,
        },
        "type": summary.reason.severity(),
        "reason": reason,
        "message": record.message(summary.reason),
        "source": { "component": COMPONENT, "host": node },
        "firstTimestamp": last,
        "lastTimestamp": last,
        "count": 1,
    });
    let params = PostParams::default();
    let request = if let Some(stored) = stored {
        // The stored version makes the write fail if another node's comes between.
        event["metadata"]["resourceVersion"] = stored["metadata"]["resourceVersion"].clone();
        event["firstTimestamp"] = stored["firstTimestamp"].clone();
        event["count"] = (stored["count"].as_u64().unwrap_or(1).saturating_add(1)).into();
        events.replace(&event_name, &params, event.to_string().into_bytes())
    } else {
        events.create(&params, event.to_string().into_bytes())
    };
    connection.call::<IgnoredAny>(request).await.map(drop)
}

/// `None` if someone else has tampered with it.
fn record_of(event: &Value) -> Option<Record> {
    let last = humantime::parse_rfc3339(event["lastTimestamp"].as_str()?).ok()?;
    let details = event["metadata"]["annotations"][DETAILS_ANNOTATION].as_str()?;
    let details: Details = serde_json::from_str(details).ok()?;
    Some(Record {
        last: seconds(last),
        details: details.iter().map(|detail| printable(detail)).collect(),
    })
}

fn seconds(time: SystemTime) -> u64 {
    (time.duration_since(UNIX_EPOCH).unwrap_or_default()).as_secs()
}

/// Whether the same request would be refused again, whatever rights the agent were given.
fn is_final(failure: &Failure) -> bool {
    failure.has_status(StatusCode::BAD_REQUEST)
        || failure.has_status(StatusCode::UNPROCESSABLE_ENTITY)
}

fn if_found(result: Result<Value, Failure>) -> Result<Option<Value>, Failure> {
    match result {
        Err(failure) if failure.has_status(StatusCode::NOT_FOUND) => Ok(None),
        result => result.map(Some),
    }
}
