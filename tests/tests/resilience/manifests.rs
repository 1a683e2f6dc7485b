//! Watched files that are caught at a bad moment.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use lb_tests::{Object, Pod, Service};

use crate::world::{PORT, TARGET, World, from_files};

fn yaml(objects: &impl Object) -> String {
    objects
        .manifests()
        .iter()
        .map(|manifest| format!("---\n{manifest:#}\n"))
        .collect()
}

fn with_slices(service: &Service, pods: &[Pod]) -> String {
    yaml(service) + &yaml(&service.slices(pods))
}

/// A world whose `web` is all in the one file that is returned.
fn with_one_file() -> (World, PathBuf) {
    let w = World::without_agent(from_files());
    let folder = w.here().agent().state_dir().with_file_name("manifests");
    fs::create_dir_all(&folder).unwrap();
    let file = folder.join("web.yaml");
    fs::write(&file, with_slices(&w.web, &w.backends)).unwrap();
    w.here()
        .set_source(format!("--from-file={}", folder.display()));
    w.start_agent(&[]);
    (w, file)
}

#[test]
fn a_broken_manifest_keeps_the_last_good_state() {
    let (w, file) = with_one_file();
    let traffic = w.traffic();
    let next = with_slices(&w.web, &w.backends[..1]);
    fs::write(&file, &next[..next.len() - 20]).unwrap();
    w.wait_for_log(&["WARN", "last good state", "web.yaml"]);
    assert_eq!(w.has_backends(&w.web, &w.backends), Ok(()));
    assert!(w.here().metric("holdfast_source_errors_total") > 0.0);
    assert_eq!(w.healthz().status, 200);

    fs::write(&file, next).unwrap();
    w.wait_for_backends(&w.web, &w.backends[..1]);
    traffic.finish();
}

#[test]
fn a_half_written_manifest_is_not_read_even_if_it_is_valid() {
    let (w, file) = with_one_file();
    let traffic = w.traffic();
    let mut writer = File::create(&file).unwrap();
    writer.write_all(yaml(&w.web).as_bytes()).unwrap();

    // This shows that the agent has looked at the folder since.
    let other = w.lab.service("other").tcp_and_udp(PORT, TARGET);
    fs::write(
        file.with_file_name("other.yaml"),
        with_slices(&other, &w.backends),
    )
    .unwrap();
    w.wait_for_backends(&other, &w.backends);
    assert_eq!(w.has_backends(&w.web, &w.backends), Ok(()));

    writer
        .write_all(yaml(&w.web.slices(&w.backends[..1])).as_bytes())
        .unwrap();
    drop(writer);
    w.wait_for_backends(&w.web, &w.backends[..1]);
    traffic.finish();
}
