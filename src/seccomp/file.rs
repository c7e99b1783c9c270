//! The format of `seccomp/*.json` and of an operator's profile.
//!
//! It is an OCI profile with comments, read strictly: a key that was ignored, such as Docker's
//! `includes`, would make its rule apply more widely than its author meant. The built-in profiles
//! are read on every start, so their text is borrowed and not copied.

use std::borrow::Cow;

use serde::{Deserialize, de::IgnoredAny};

use super::action::Action;
use super::condition::Condition;
use super::profile::{Origin, Profile};
use super::syscall::Syscall;
use base::error::{Context, Result, bail};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct File<'a> {
    #[serde(default, rename = "comment")]
    _comment: IgnoredAny,
    default_action: String,
    default_errno_ret: Option<u32>,
    architectures: Option<Vec<String>>,
    flags: Option<Vec<String>>,
    listener_path: Option<String>,
    listener_metadata: Option<String>,
    #[serde(borrow)]
    syscalls: Option<Vec<ProfileRule<'a>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ProfileRule<'a> {
    #[serde(default, rename = "comment")]
    _comment: IgnoredAny,
    #[serde(borrow)]
    names: Vec<Text<'a>>,
    action: Text<'a>,
    errno_ret: Option<u32>,
    args: Option<Vec<Argument<'a>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Argument<'a> {
    index: u32,
    value: u64,
    #[serde(default)]
    value_two: u64,
    #[serde(borrow)]
    op: Text<'a>,
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl Profile {
    pub fn parse(text: &str) -> Result<Self> {
        let file: File = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        let head = bundle::Seccomp {
            default_action: file.default_action,
            default_errno_ret: file.default_errno_ret,
            architectures: file.architectures.unwrap_or_default(),
            flags: file.flags,
            listener_path: file.listener_path.unwrap_or_default(),
            listener_metadata: file.listener_metadata.unwrap_or_default(),
            syscalls: Vec::new(),
        };
        let mut profile = Self::without_rules(Origin::File, &head)?;
        for (position, rule) in file.syscalls.iter().flatten().enumerate() {
            let added = rule.add_to(&mut profile);
            added.with_context(|| format!("syscalls[{position}]"))?;
        }
        Ok(profile)
    }
}

impl ProfileRule<'_> {
    fn add_to(&self, profile: &mut Profile) -> Result<()> {
        let action = Action::parse(&self.action.0, self.errno_ret)?;
        let mut calls = Vec::with_capacity(self.names.len());
        for Text(name) in &self.names {
            match Syscall::named(name) {
                Some(call) => calls.push(call),
                // A misspelt name would let through the call that it was meant to stop.
                None if action > profile.default && !profile.default.denies() => {
                    bail!("{}", Syscall::unknown(name))
                }
                None => {}
            }
        }
        let parse =
            |arg: &Argument| Condition::parse(arg.index, &arg.op.0, arg.value, arg.value_two);
        let conditions = self.args.iter().flatten().map(parse);
        profile.add(calls, action, conditions.collect::<Result<_>>()?)
    }
}
