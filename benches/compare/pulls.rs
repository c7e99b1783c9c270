//! From a name in a registry to the end of the first command.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::Result;
use crate::bundle::SCRATCH;
use crate::engines::{self, DOCKER};
use crate::report::Target::AtMost;
use crate::report::{Pace, Report, contender};
use crate::runtime::{Runtime, succeed, time};

const REGISTRY: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/support/registry/registry"
);
const IMAGE: &str = "127.0.0.1:5000/prepared:latest";
/// As in an image that has a system, a language, its packages and a project.
const FILES_OF_LAYERS: [usize; 4] = [8_000, 7_000, 4_500, 500];
const FILE_SIZE: usize = 10_000;

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn registry() -> Command {
    let mut command = Command::new(REGISTRY);
    command.arg(format!("{SCRATCH}/registry"));
    command
}

/// Its files are pieces of a real program, so they shrink about as much as an image's do.
fn layer(number: usize, count: usize) -> Result<String> {
    let (path, program) = (
        format!("{SCRATCH}/layer-{number}.tar"),
        fs::read("/bin/busybox")?,
    );
    let mut archive = tar::Builder::new(File::create(&path)?);
    let mut add = |name: String, contents: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header.set_size(contents.len() as u64);
        archive.append_data(&mut header, name, contents)
    };
    if number == 0 {
        add("bin/true".into(), &program)?;
    }
    for (file, contents) in (0..count).zip(program.chunks_exact(FILE_SIZE).cycle()) {
        add(format!("usr/lib/{number}/{}/{file}", file / 20), contents)?;
    }
    archive.finish()?;
    Ok(path)
}

fn serve() -> Result<Server> {
    let layers = FILES_OF_LAYERS.into_iter().enumerate();
    let layers = Result::<Vec<_>>::from_iter(layers.map(|(number, count)| layer(number, count)))?;
    succeed(
        registry()
            .args(["push", "prepared:latest", "{}"])
            .args(&layers),
    )?;
    layers.iter().try_for_each(fs::remove_file)?;
    let mut command = registry();
    command
        .args(["serve", "127.0.0.1", "open"])
        .stdout(Stdio::piped());
    let mut server = Server(command.spawn()?);
    let output = server.0.stdout.take().ok_or("the registry has no output")?;
    let ready = BufReader::new(output).lines().next();
    ready.ok_or("the registry did not start")??;
    Ok(server)
}

/// Times the first two of these lines. The third removes the image, and nobody inherits another's unwritten files.
fn first_command(run: impl Fn(&str) -> Result<f64>, lines: [String; 3]) -> Result<f64> {
    let [pull, start, remove] = lines;
    rustix::fs::syncfs(File::open("/var/lib")?)?;
    let taken = run(&pull)? + run(&start)?;
    run(&remove).map(|_| taken)
}

pub fn beside_docker(report: &mut Report) -> Result<()> {
    engines::start_docker()?;
    let (ours, _server) = (Runtime::stockade("standard")?, serve()?);
    let docker = |line: &str| time(Command::new(DOCKER).args(line.split(' ')));
    let with_command = |start: &str, dashes: &str| {
        [
            format!("image pull {IMAGE}"),
            format!("{start} {IMAGE} {dashes}/bin/true"),
            format!("image remove {IMAGE}"),
        ]
    };
    let contenders = vec![
        contender("image pull", || {
            first_command(|it| ours.time(it), with_command("do --image", "-- "))
        }),
        contender("docker pull", || {
            let start = "run --rm --network=none --runtime=peer-runc";
            first_command(docker, with_command(start, ""))
        }),
    ];
    let title = "pull 200 MB in 20,000 files from loopback, and run true";
    report
        .race(title, "ms", 7, Pace::Paused, contenders)?
        .ratio("image pull", "docker pull", Some(AtMost(0.7)));
    Ok(())
}
