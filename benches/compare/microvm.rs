//! A start in a microVM, beside the same QEMU and kernel booting to an empty init.

use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use crate::Result;
use crate::bundle::{Bundle, SCRATCH};
use crate::gvisor::and_top_up;
use crate::report::Target::AtMost;
use crate::report::{Pace, Report, contender};
use crate::runtime::{Runtime, succeed};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

pub fn start(report: &mut Report) -> Result<()> {
    let (ours, image) = (Runtime::stockade("untrusted")?, format!("{SCRATCH}/guest"));
    let bundle = Bundle::new(&["/bin/true"])?.with_profile()?.write()?;
    succeed(
        Command::new(format!("{REPOSITORY}/scripts/guest-image"))
            .arg(format!("{}/kernel", env::var("STOCKADE_TOOLS")?))
            .arg(&ours.program)
            .arg(&image),
    )?;
    let has_kvm = fs::read_to_string("/proc/cpuinfo")?
        .split_whitespace()
        .any(|it| it == "vmx" || it == "svm")
        && fs::exists("/dev/kvm")?;
    let accelerator = if has_kvm { "kvm" } else { "tcg" };
    let with_spares = |name, count: u32| {
        let table = format!("[tiers.untrusted]\nbackend = 'microvm'\nspare_guests = {count}");
        ours.under(
            name,
            &format!("{table}\n[microvm]\nimage = '{image}'\naccelerator = '{accelerator}'"),
        )
    };
    let (ours, warm) = (with_spares("microvm", 0)?, with_spares("spare", 1)?);

    let mut bare = bare_qemu(&ours, &image)?;
    let contenders = vec![
        contender("run", || ours.time_run(&bundle)),
        contender("with a spare guest", || {
            and_top_up(&warm, warm.time_run(&bundle))
        }),
        contender("empty init", || boot(&mut bare)),
    ];
    report
        .race(
            &format!("a microVM under {accelerator}, after a pause"),
            "ms",
            9,
            Pace::Paused,
            contenders,
        )?
        .ratio("run", "empty init", Some(AtMost(1.15)))
        .ratio("with a spare guest", "run", None);
    Runtime::stockade("untrusted")?
        .under("spare", "")?
        .time("pool spare")
        .map(drop)
}

/// QEMU's status is 0 after a panic too.
fn boot(qemu: &mut Command) -> Result<f64> {
    let started = Instant::now();
    match succeed(qemu)? {
        console if console.contains("empty init") => Ok(started.elapsed().as_secs_f64() * 1e3),
        console => Err(format!("the empty init was not reached: {console}").into()),
    }
}

/// The command line of a real container's QEMU, with another init, and without the devices that need a peer.
fn bare_qemu(ours: &Runtime, image: &str) -> Result<Command> {
    let id = ours.start(&Bundle::new(&["/bin/sleep", "1000"])?.write()?)?;
    let pid = succeed(Command::new("pgrep").args(["--newest", "qemu-system"]))?;
    let line = fs::read_to_string(format!("/proc/{}/cmdline", pid.trim()))?;
    ours.delete(&id)?;
    let pack =
        r#"cc -static -O2 "$0" -o stockade && echo stockade | cpio --quiet -o -H newc >empty"#;
    succeed(
        Command::new("sh")
            .args(["-c", pack, &format!("{REPOSITORY}/benches/compare/empty.c")])
            .current_dir(image),
    )?;

    let mut words: Vec<String> = Vec::new();
    for word in line.split_terminator('\0') {
        if [",fd=", ",chardev=", ",netdev="]
            .iter()
            .any(|it| word.contains(it))
        {
            words.pop();
        } else {
            words.push(
                word.replace("/guest/initramfs", "/guest/empty")
                    .replace("/guest/", &format!("{image}/")),
            );
        }
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    Ok(command)
}
