//! The allocator's writes, in the apiserver's terms.

use std::{net::IpAddr, time::SystemTime};

use anyhow::{Context, Result};
use hyper::StatusCode;
use k8s_openapi::api::{coordination, core::v1};
use kube::{
    api::{GetParams, Patch, PatchParams, PostParams},
    core::Request,
};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{
    objects::{Reservation, Reservations},
    outbox::{Content, Outcome, Write},
};
use crate::{
    model::Name,
    source::apiserver::{Connection, collection, follower::Failure},
};

const COMPONENT: &str = "holdfast-allocator";
const RESERVATIONS_ANNOTATION: &str = "holdfast.lb/reservations";

/// The Lease as this allocator last read or wrote it.
pub struct Lease {
    name: Name,
    /// Its `uid` and `resourceVersion` make each write conditional.
    object: Value,
    pub reservations: Reservations,
}

impl Lease {
    /// One that does not exist yet is empty.
    pub async fn read(connection: &Connection, name: &Name) -> Result<Self> {
        let (namespace, short_name) = name.parts();
        let request = Self::collection(name).get(short_name, &GetParams::default());
        let object: Value = match connection.call(request).await {
            Err(failure) if failure.has_status(StatusCode::NOT_FOUND) => json!({
                "apiVersion": "coordination.k8s.io/v1",
                "kind": "Lease",
                "metadata": { "namespace": namespace, "name": short_name },
            }),
            result => result.with_context(|| format!("cannot read the Lease {name}"))?,
        };
        let text = object["metadata"]["annotations"][RESERVATIONS_ANNOTATION].as_str();
        let reservations = serde_json::from_str(text.unwrap_or("{}")).with_context(|| {
            format!("the Lease {name} is damaged; remove its annotation {RESERVATIONS_ANNOTATION}")
        })?;
        Ok(Self {
            name: name.clone(),
            object,
            reservations,
        })
    }

    /// `None` if someone else has changed it.
    pub async fn store(
        mut self,
        connection: &Connection,
        reservations: Reservations,
    ) -> Result<Option<Self>> {
        let name = self.name;
        self.object["metadata"]["annotations"][RESERVATIONS_ANNOTATION] =
            serde_json::to_string(&reservations)?.into();
        // A PUT also creates a Lease, and unlike a POST it lets a role name the one that it may.
        let body = serde_json::to_vec(&self.object)?;
        let request = Self::collection(&name).replace(name.parts().1, &PostParams::default(), body);
        let is_new = self.object["metadata"]["resourceVersion"].is_null();
        match connection.call(request).await {
            Ok(object) => Ok(Some(Self {
                name,
                object,
                reservations,
            })),
            Err(failure) if failure.has_status(StatusCode::CONFLICT) => Ok(None),
            // It exists by now, and so the apiserver demands a version.
            Err(failure) if is_new && failure.has_status(StatusCode::UNPROCESSABLE_ENTITY) => {
                Ok(None)
            }
            Err(failure) => Err(failure).with_context(|| format!("cannot write the Lease {name}")),
        }
    }

    fn collection(name: &Name) -> Request {
        collection::<coordination::v1::Lease>(Some(name.parts().0))
    }
}

pub async fn send(connection: &Connection, write: &Write) -> Outcome {
    let result = match &write.content {
        Content::Status(reservation) => write_status(connection, write, reservation).await,
        Content::Warning(obstacle) => {
            let event = ("Warning", obstacle.reason(), obstacle.to_string());
            record(connection, write, event).await
        }
    };
    let Err(failure) = result else {
        return Outcome::Done;
    };
    // The Service has changed or gone, which the watch will tell, or the Event exists already.
    if failure.has_status(StatusCode::CONFLICT) || failure.has_status(StatusCode::NOT_FOUND) {
        return Outcome::Done;
    }
    tracing::warn!("{}: a write has failed: {failure}", write.service);
    match failure {
        Failure::Refused { code, message, .. } if code != StatusCode::TOO_MANY_REQUESTS => {
            Outcome::Refused(message)
        }
        _ => Outcome::Failed,
    }
}

async fn write_status(
    connection: &Connection,
    write: &Write,
    Reservation { version, addresses }: &Reservation,
) -> Result<(), Failure> {
    let (namespace, name) = write.service.parts();
    let ingress = Vec::from_iter(addresses.iter().map(|address| json!({ "ip": address })));
    let patch = Patch::Merge(json!({
        "metadata": { "resourceVersion": version },
        "status": { "loadBalancer": { "ingress": ingress } },
    }));
    let params = PatchParams {
        field_manager: Some(COMPONENT.to_owned()),
        ..PatchParams::default()
    };
    let services = collection::<v1::Service>(Some(namespace));
    let request = services.patch_subresource("status", name, &params, &patch);
    connection.call::<IgnoredAny>(request).await?;

    if !addresses.is_empty() {
        let list = Vec::from_iter(addresses.iter().map(IpAddr::to_string)).join(" and ");
        let event = ("Normal", "AddressAssigned", format!("assigned {list}"));
        // The status says the same, so this Event is not worth a second attempt.
        if let Err(failure) = record(connection, write, event).await {
            tracing::debug!("{}: no Event was recorded: {failure}", write.service);
        }
    }
    Ok(())
}

/// The Event's name follows from what it says. So neither a restart nor a second allocator
/// repeats one that the apiserver still has.
async fn record(
    connection: &Connection,
    Write { service, uid, .. }: &Write,
    (kind, reason, message): (&str, &str, String),
) -> Result<(), Failure> {
    tracing::info!("{service}: {message}");
    let (namespace, name) = service.parts();
    let digest = crc32fast::hash(format!("{uid} {message}").as_bytes());
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": { "namespace": namespace, "name": format!("{name}.holdfast-{digest:08x}") },
        "involvedObject": {
            "apiVersion": "v1",
            "kind": "Service",
            "namespace": namespace,
            "name": name,
            "uid": uid,
        },
        "type": kind,
        "reason": reason,
        "message": message,
        "source": { "component": COMPONENT },
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    let events = collection::<v1::Event>(Some(namespace));
    let request = events.create(&PostParams::default(), event.to_string().into_bytes());
    connection.call::<IgnoredAny>(request).await.map(drop)
}
