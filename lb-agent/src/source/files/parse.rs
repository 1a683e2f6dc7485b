//! One manifest file: YAML or JSON, in any encoding that an editor or a shell writes.

use std::{fs, io::Read, path::Path, sync::Arc};

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use k8s_openapi::api::core::v1::Endpoints;
use serde::Deserialize;
use serde_json::{Map, Value, value::RawValue};
use serde_saphyr::Spanned;

use super::{MAX_OBJECTS, endpoints, preview, shown};
use crate::{
    model::Change,
    source::{
        convert::{Converted, Kind},
        printable, wire,
    },
};

const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_DEPTH: usize = 64;

/// Keys and values that all of a file's aliases together may stand for.
const MAX_ALIAS_EXPANSION: usize = 1_000_000;

pub struct Entry {
    pub id: Id,
    pub line: u64,
    /// It is a slice made from an `Endpoints` object, which counts only where there is no other.
    pub is_fallback: bool,
    /// `None` if the object is malformed.
    pub change: Option<Change>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
    /// The kind, namespace and name.
    pub description: Arc<str>,
}

/// A document: an object, or a list of them.
#[derive(Deserialize)]
#[serde(expecting = "a Kubernetes object")]
struct Document<const IS_PREVIEW: bool> {
    items: Option<Vec<Spanned<Item<IS_PREVIEW>>>>,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

/// Converted as soon as it is read, so that a long list is never in memory as a tree.
#[derive(Deserialize)]
#[serde(from = "Value")]
enum Item<const IS_PREVIEW: bool> {
    Ours(Id, Box<Converted>),
    Endpoints(Vec<(Id, Converted)>),
    Foreign,
    /// A kind that its author surely meant us to read.
    Mistaken(String),
    /// The apiserver's own lists state the kind only once, possibly after the items.
    Kindless(Value),
}

impl<const IS_PREVIEW: bool> From<Value> for Item<IS_PREVIEW> {
    fn from(mut object: Value) -> Self {
        make_integers(&mut object);
        let text = |field: &str| object[field].as_str().map(str::to_owned);
        match (text("kind"), text("apiVersion")) {
            (Some(kind), api_version) => Self::new(&kind, api_version.as_deref(), object),
            (None, _) => Self::Kindless(object),
        }
    }
}

/// Some generators write 80 as `80.0`, and `kubectl` takes that.
fn make_integers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(make_integers),
        Value::Object(fields) => fields.values_mut().for_each(make_integers),
        Value::Number(number) => {
            if let Some(whole) = number.as_f64().filter(|float| float.fract() == 0.0) {
                *number = (whole as i64).into();
            }
        }
        _ => {}
    }
}

impl<const IS_PREVIEW: bool> Item<IS_PREVIEW> {
    fn new(kind: &str, api_version: Option<&str>, mut object: Value) -> Self {
        // Knative, for one, has a Service of its own.
        let group =
            api_version.map(|version| version.rsplit_once('/').map_or("", |(group, _)| group));
        let kind = match (kind, group) {
            ("Service", None | Some("")) => Kind::Service,
            ("Endpoints", None | Some("")) => return Self::Endpoints(mirror(object)),
            ("Node", None | Some("")) => Kind::Node,
            ("EndpointSlice", None | Some("discovery.k8s.io")) => Kind::EndpointSlice,
            (_, None | Some("" | "discovery.k8s.io")) if is_miswritten(kind) => {
                return Self::Mistaken(printable(kind));
            }
            _ => return Self::Foreign,
        };
        let identity = identity(&object);
        let description = kind.describe(&identity);
        let notes = IS_PREVIEW.then(|| preview::review(kind, &mut object));
        let mut converted = kind.convert(&object, || identity);
        let notes = notes.into_iter().flatten();
        (converted.warnings)
            .extend(notes.map(|note| format!("{description}: {}", printable(&note))));
        let description = description.into();
        Self::Ours(Id { description }, Box::new(converted))
    }
}

fn identity(object: &Value) -> wire::Identity {
    wire::Identified::deserialize(object)
        .unwrap_or_default()
        .metadata
}

fn mirror(mut object: Value) -> Vec<(Id, Converted)> {
    let named = |object: &Value| {
        let description = Kind::EndpointSlice.describe(&identity(object)).into();
        Id { description }
    };
    // An item of the apiserver's own list has neither.
    (object["kind"], object["apiVersion"]) = ("Endpoints".into(), "v1".into());
    let convert = |slice: Value| {
        (
            named(&slice),
            Kind::EndpointSlice.convert(&slice, || identity(&slice)),
        )
    };
    match serde_path_to_error::deserialize::<_, Endpoints>(&object) {
        Ok(parsed) => endpoints::slices(parsed).into_iter().map(convert).collect(),
        Err(error) => {
            let warning = format!("skipping Endpoints {}: {error}", identity(&object).name);
            let warnings = vec![printable(&warning)];
            vec![(
                named(&object),
                Converted {
                    change: None,
                    warnings,
                },
            )]
        }
    }
}

/// One of ours in the wrong case, or what cannot be a kind at all.
fn is_miswritten(kind: &str) -> bool {
    ["service", "node", "endpointslice", "endpoints"].contains(&kind.to_lowercase().as_str())
        || !kind.chars().all(|letter| letter.is_ascii_alphanumeric())
}

/// A preview is for `plan`; see [`preview`].
pub fn file(path: &Path, is_preview: bool, warn: &mut dyn FnMut(&str)) -> Result<Vec<Entry>> {
    let name = shown(path);
    let text = separate_json_documents(read(path).with_context(|| format!("cannot read {name}"))?);
    let mut is_doubtful = false;
    let note = &mut |warning: &str| {
        is_doubtful = true;
        warn(warning);
    };
    let entries = if is_preview {
        entries::<true>(&name, &text, note)
    } else {
        entries::<false>(&name, &text, note)
    };
    // What the parser says of such a line does not name the cause, and nor would an editor show it.
    let blame = |line| {
        format!(
            "{name}:{line}: YAML takes the no-break space (U+00A0) here for text; replace it with a space"
        )
    };
    match (entries, no_break_space(&text)) {
        (Err(error), Some(line)) => Err(error.context(blame(line))),
        (Ok(entries), line) => {
            line.filter(|_| is_doubtful)
                .into_iter()
                .for_each(|line| warn(&blame(line)));
            Ok(entries)
        }
        (error, None) => error,
    }
}

/// The first line that has one where YAML needs a space: in its indentation, or after `:` or `-`.
fn no_break_space(text: &str) -> Option<usize> {
    let is_misplaced = |(position, _): &(usize, _)| {
        let before = text[..*position].trim_end_matches(' ');
        before.is_empty() || before.ends_with([':', '-', '\n'])
    };
    let (position, _) = text.match_indices('\u{a0}').find(is_misplaced)?;
    Some(1 + text[..position].matches('\n').count())
}

fn entries<const IS_PREVIEW: bool>(
    name: &str,
    text: &str,
    warn: &mut dyn FnMut(&str),
) -> Result<Vec<Entry>> {
    // The parser would get there too, but only after reading a million documents.
    if let Some((line, _)) = (1..)
        .zip(text.lines())
        .filter(|(_, line)| line.starts_with("---"))
        .nth(MAX_OBJECTS)
    {
        bail!("{name}:{line}: more than the limit of {MAX_OBJECTS} documents");
    }
    let documents: Vec<Spanned<Option<Document<IS_PREVIEW>>>> =
        serde_saphyr::from_multiple_with_options(text, options(text)).map_err(|error| {
            let line = error
                .location()
                .map(|location| format!(":{}", location.line()))
                .unwrap_or_default();
            anyhow!(
                "{name}{line}: {}",
                printable(&error.render_with_formatter(&serde_saphyr::UserMessageFormatter))
            )
        })?;

    if IS_PREVIEW && documents.iter().all(|document| document.value.is_none()) {
        warn(&format!("{name}:1: the file is empty"));
    }
    let mut entries = Vec::new();
    for document in documents {
        let Some(Document { items, fields }) = document.value else {
            continue;
        };
        let fields = Value::Object(fields);
        let list_of = fields["kind"]
            .as_str()
            .and_then(|kind| kind.strip_suffix("List"))
            .map(str::to_owned);
        let items = match items.filter(|_| list_of.is_some()) {
            Some(items) => items
                .into_iter()
                .map(|item| (item.referenced.line(), item.value))
                .collect(),
            None => vec![(document.referenced.line(), Item::from(fields))],
        };
        for (line, item) in items {
            let item = match (item, list_of.as_deref()) {
                (Item::Kindless(object), Some(kind)) if !kind.is_empty() => {
                    Item::new(kind, None, object)
                }
                (item, _) => item,
            };
            let mut add = |id, converted: Converted, is_fallback| {
                for warning in &converted.warnings {
                    warn(&format!("{name}:{line}: {warning}"));
                }
                let change = converted.change;
                entries.push(Entry {
                    id,
                    line,
                    is_fallback,
                    change,
                });
            };
            match item {
                Item::Ours(id, converted) => add(id, *converted, false),
                Item::Endpoints(slices) => {
                    slices
                        .into_iter()
                        .for_each(|(id, slice)| add(id, slice, true));
                }
                Item::Foreign => {}
                Item::Mistaken(kind) => warn(&format!(
                    "{name}:{line}: ignoring the kind \"{kind}\"; only Service, EndpointSlice, Endpoints and Node are read"
                )),
                Item::Kindless(_) => {
                    bail!("{name}:{line}: this object has no kind; is the file cut short?")
                }
            }
        }
    }
    Ok(entries)
}

/// `jq` prints objects one after the other, which `kubectl` takes and YAML does not. Line numbers
/// are kept.
fn separate_json_documents(text: String) -> String {
    if !(text.trim_start().starts_with('{') && text.contains("\n{")) {
        return text;
    }
    let documents = serde_json::Deserializer::from_str(&text).into_iter::<&RawValue>();
    let Ok(documents) = documents.collect::<Result<Vec<_>, _>>() else {
        return text;
    };
    let (mut separated, mut copied) = (String::new(), 0);
    for document in documents {
        let start = document.get().as_ptr().addr() - text.as_ptr().addr();
        separated += &text[copied..start];
        if separated.ends_with('\n') {
            separated += "--- ";
        }
        copied = start;
    }
    separated + &text[copied..]
}

fn options(text: &str) -> serde_saphyr::Options {
    // Real manifests spend at least four bytes on each key or value.
    let nodes = MAX_ALIAS_EXPANSION + text.len() / 4;
    let mut budget = serde_saphyr::Budget::default();
    budget.max_depth = MAX_DEPTH;
    budget.max_documents = MAX_OBJECTS;
    budget.max_nodes = nodes;
    budget.max_events = 2 * nodes;
    budget.max_total_scalar_bytes = MAX_FILE_BYTES as usize;
    budget.max_total_comment_bytes = MAX_FILE_BYTES as usize;
    budget.max_merge_keys = MAX_OBJECTS;
    // One anchor used by every object is ordinary. What counts is how far aliases expand.
    budget.enforce_alias_anchor_ratio = false;
    let mut options = serde_saphyr::Options::default();
    options.budget = Some(budget);
    options.alias_limits.max_total_replayed_events = MAX_ALIAS_EXPANSION;
    options.with_snippet = false;
    options
}

fn read(path: &Path) -> Result<String> {
    let too_large = || format!("it is larger than {} MiB; split it", MAX_FILE_BYTES >> 20);
    let file = fs::File::open(path)?;
    ensure!(file.metadata()?.len() <= MAX_FILE_BYTES, too_large());
    let mut bytes = Vec::new();
    // A pipe has no size to check beforehand.
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, too_large());
    decode(&bytes)
}

fn decode(bytes: &[u8]) -> Result<String> {
    // Without a byte order mark, UTF-16 shows in the zero half of its first character.
    let (encoding, start) = Encoding::for_bom(bytes).unwrap_or(match bytes {
        [0, _, ..] => (UTF_16BE, 0),
        [_, 0, ..] => (UTF_16LE, 0),
        _ => (UTF_8, 0),
    });
    // Bytes of another encoding become U+FFFD. In a comment or a description that does no harm,
    // and no address or keyword can contain one.
    let (text, _) = encoding.decode_without_bom_handling(&bytes[start..]);
    if let Some(position) = text.find('\0') {
        bail!(
            "line {} holds a NUL character; save the file as UTF-8 or UTF-16",
            1 + text[..position].matches('\n').count()
        );
    }
    // Concatenated files leave their byte order marks at the start of a line.
    Ok(text.replace("\n\u{feff}", "\n"))
}
