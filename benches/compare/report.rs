//! Takes samples in turns, and reports them as tables and as JSON.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::runtime::Runtime;

/// A contender's name, and how to take one sample of it.
pub type Contender<'a> = (String, Box<dyn FnMut() -> Result<f64> + 'a>);

pub fn contender<'a>(name: &str, sample: impl FnMut() -> Result<f64> + 'a) -> Contender<'a> {
    (name.into(), Box::new(sample))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// Each contender in turn runs a few times in a row, so that it meets its own clean-up.
    BackToBack,
    /// After a pause, as when an agent asks for one command at a time.
    Paused,
}

#[derive(Default, Serialize)]
pub struct Report {
    #[serde(skip)]
    pub quick: bool,
    pub machine: Vec<String>,
    pub tables: Vec<Table>,
}

#[derive(Deserialize, Serialize)]
pub struct Table {
    pub title: String,
    unit: String,
    pub rows: Vec<Row>,
    comparisons: Vec<Comparison>,
}

#[derive(Deserialize, Serialize)]
pub struct Row {
    pub name: String,
    samples: usize,
    pub median: f64,
    /// Only from 100 samples up, since with fewer it would be the maximum.
    p99: Option<f64>,
}

#[derive(Deserialize, Serialize)]
struct Comparison {
    what: String,
    value: f64,
    target: Option<Target>,
    met: Option<bool>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

impl Report {
    pub fn describe_machine(&mut self) -> Result<()> {
        let processors = fs::read_to_string("/proc/cpuinfo")?;
        let model = processors
            .lines()
            .find_map(|line| line.strip_prefix("model name\t: "));
        let cgroups = if fs::exists("/sys/fs/cgroup/cgroup.controllers")? {
            "v2"
        } else {
            "v1"
        };
        self.machine = vec![
            format!(
                "{} x {}",
                std::thread::available_parallelism()?,
                model.unwrap_or("unknown CPU")
            ),
            format!(
                "Linux {}",
                fs::read_to_string("/proc/sys/kernel/osrelease")?.trim()
            ),
            format!("cgroup {cgroups}"),
        ];
        for (peer, oldest) in [("crun", [1, 27]), ("runc", [1, 4]), ("runsc", [0, 0])] {
            let version = Runtime::peer(peer)?.version()?;
            let numbers = version
                .rsplit(' ')
                .next()
                .unwrap_or_default()
                .split('.')
                .map_while(|part| part.parse::<u32>().ok());
            let is_old = peer != "runsc" && numbers.lt(oldest);
            self.machine.push(if is_old {
                format!("{version} (older than the targets are set against)")
            } else {
                version
            });
        }
        println!("{}", self.machine.join(", "));
        Ok(())
    }

    /// `full`, or a tenth of it for a quick run.
    pub fn count(&self, full: usize) -> usize {
        if self.quick { full.div_ceil(10) } else { full }
    }

    /// Samples the contenders in turns, so that drift in the machine falls on all alike.
    pub fn race(
        &mut self,
        title: &str,
        unit: &'static str,
        rounds: usize,
        pace: Pace,
        mut contenders: Vec<Contender>,
    ) -> Result<&mut Table> {
        let rounds = self.count(rounds);
        let streak = if pace == Pace::BackToBack {
            rounds.div_ceil(20)
        } else {
            1
        };
        let mut samples = vec![Vec::new(); contenders.len()];
        // Every cache is warm, crun's of compiled filters among them.
        contenders
            .iter_mut()
            .try_for_each(|(_, sample)| sample().map(drop))?;
        for round in 0..rounds.div_ceil(streak) {
            // The order turns, so that nobody always follows the same neighbour.
            for turn in 0..contenders.len() {
                let index = (turn + round) % contenders.len();
                for _ in 0..streak {
                    if pace == Pace::Paused {
                        pause()?;
                    }
                    samples[index].push(contenders[index].1()?);
                }
            }
        }
        Ok(self.table(
            title,
            unit,
            contenders
                .into_iter()
                .map(|(name, _)| name)
                .zip(samples)
                .collect(),
        ))
    }

    pub fn table(
        &mut self,
        title: &str,
        unit: &'static str,
        samples: Vec<(String, Vec<f64>)>,
    ) -> &mut Table {
        println!(
            "\n{title:<58} {:>10} {:>10} {:>6}",
            format!("median {unit}"),
            "p99",
            "n"
        );
        let rows = samples.into_iter().map(|(name, mut values)| {
            values.sort_by(f64::total_cmp);
            let at = |fraction: f64| {
                values[((values.len() as f64 * fraction).ceil() as usize).max(1) - 1]
            };
            let row = Row {
                name,
                samples: values.len(),
                median: at(0.5),
                p99: (values.len() >= 100).then(|| at(0.99)),
            };
            let p99 = row.p99.map_or("-".into(), |p99| format!("{p99:.2}"));
            println!(
                "  {:<56} {:>10.2} {p99:>10} {:>6}",
                row.name, row.median, row.samples
            );
            row
        });
        let index = self.tables.len();
        self.tables.push(Table {
            title: title.into(),
            unit: unit.into(),
            rows: rows.collect(),
            comparisons: Vec::new(),
        });
        &mut self.tables[index]
    }
}

/// At least 30 ms, and until nothing else is running: what one contender left to the kernel or to systemd must not
/// fall in the next one's time.
fn pause() -> Result<()> {
    for _ in 0..50 {
        sleep(Duration::from_millis(30));
        if fs::read_to_string("/proc/loadavg")?.contains(" 1/") {
            break;
        }
    }
    Ok(())
}

impl Table {
    pub fn median(&self, name: &str) -> f64 {
        self.rows
            .iter()
            .find(|row| row.name == name)
            .map_or(f64::NAN, |row| row.median)
    }

    /// The ratio of two medians.
    pub fn ratio(&mut self, ours: &str, theirs: &str, target: Option<Target>) -> &mut Self {
        self.judge(
            &format!("{ours} / {theirs}"),
            self.median(ours) / self.median(theirs),
            target,
        )
    }

    pub fn judge(&mut self, what: &str, value: f64, target: Option<Target>) -> &mut Self {
        let (bound, met) = match target {
            Some(Target::AtMost(limit)) => (format!("at most {limit:.2}"), Some(value <= limit)),
            Some(Target::AtLeast(limit)) => (format!("at least {limit:.2}"), Some(value >= limit)),
            None => (String::new(), None),
        };
        let verdict = met.map_or("", |met| if met { ": met" } else { ": MISSED" });
        println!("  > {what:<54} {value:>10.2}   {bound}{verdict}");
        self.comparisons.push(Comparison {
            what: what.into(),
            value,
            target,
            met,
        });
        self
    }
}
