//! The files that `cargo xtask dist` makes for two architectures.

use std::fs;
use std::path::Path;
use std::process::Command;

use lb_tests::{agent_binary, output_of, tool};
use serde_json::Value;
use tempfile::TempDir;

lb_tests::tests![the_image_and_the_tarballs_hold_the_agents_that_were_tested];

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn unpack(archive: &Path) -> TempDir {
    let folder = TempDir::new().unwrap();
    let mut tar = Command::new("tar");
    output_of(tar.arg("-xf").arg(archive).current_dir(&folder), "").unwrap();
    folder
}

fn the_image_and_the_tarballs_hold_the_agents_that_were_tested() {
    let dist = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/dist");
    let image = unpack(&dist.join(format!("holdfast-{VERSION}.oci.tar")));
    let read = |path: &Path| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap();
    let blob = |descriptor: &Value| {
        let digest = descriptor["digest"].as_str().unwrap();
        image.path().join("blobs").join(digest.replace(':', "/"))
    };
    let index = read(&blob(
        &read(&image.path().join("index.json"))["manifests"][0],
    ));

    let agents = [
        ("amd64", agent_binary()),
        ("arm64", tool("programs-arm64").join("lb-agent")),
    ];
    for (n, (architecture, agent)) in agents.into_iter().enumerate() {
        let descriptor = &index["manifests"][n];
        let manifest = read(&blob(descriptor));
        for platform in [&descriptor["platform"], &read(&blob(&manifest["config"]))] {
            assert_eq!(platform["architecture"], architecture);
        }
        let release = format!("holdfast-{VERSION}-linux-{architecture}");
        let tarball = unpack(&dist.join(format!("{release}.tar.gz")));
        let layer = unpack(&blob(&manifest["layers"][0]));
        for copy in [
            tarball.path().join(release).join("lb-agent"),
            layer.path().join("usr/bin/lb-agent"),
        ] {
            let is_same = fs::read(&copy).unwrap() == fs::read(&agent).unwrap();
            assert!(is_same, "{} is another agent", copy.display());
        }
    }
}
