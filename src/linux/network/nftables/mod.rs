//! Writes and reads nftables tables.

mod rule;

use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    DefaultNla, NLA_F_NESTED, NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, NlasIterator,
};

pub use self::rule::{Rule, Way, rule};
use super::netlink::{Netlink, bytes, request};
use base::error::{Context, Result, unless};

/// A message's own header: the family `inet`, which is IPv4 and IPv6 together.
const INET: [u8; 4] = [libc::NFPROTO_INET as u8, 0, 0, 0];
/// The attribute that names the table, in a table's, a chain's and a rule's message alike.
const TABLE: u16 = 1;
const RULE_USERDATA: u16 = 7;

/// `nft` shows no longer comment.
const COMMENT: usize = 127;

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    bytes(&[DefaultNla::new(kind, value.into())].as_slice())
}

fn nest(kind: u16, inner: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED, &inner.concat())
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}

fn kind(message: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
}

/// A chain's type, hook and priority.
pub type Hook = (&'static str, i32, i32);

/// A table that is yet to be loaded, or changes to one.
pub struct Table {
    name: String,
    messages: Vec<(i32, Vec<u8>)>,
}

impl Table {
    pub fn new(name: &str) -> Self {
        let mut table = Self::existing(name);
        table.add(libc::NFT_MSG_NEWTABLE, &[]);
        table
    }

    pub fn existing(name: &str) -> Self {
        Self {
            name: name.into(),
            messages: Vec::new(),
        }
    }

    fn add(&mut self, message: i32, attributes: &[Vec<u8>]) {
        self.messages.push((
            message,
            [&INET[..], &text(TABLE, &self.name), &attributes.concat()].concat(),
        ));
    }

    pub fn chain(
        &mut self,
        name: &str,
        (kind, hook, priority): Hook,
        rules: impl IntoIterator<Item = Rule>,
    ) {
        let hook = nest(4, &[number(1, hook as u32), number(2, priority as u32)]);
        self.add(
            libc::NFT_MSG_NEWCHAIN,
            &[text(3, name), hook, text(7, kind)],
        );
        self.append(name, rules);
    }

    /// A chain that only other chains lead to. It has to come before them.
    pub fn inner_chain(&mut self, name: &str, rules: impl IntoIterator<Item = Rule>) {
        self.add(libc::NFT_MSG_NEWCHAIN, &[text(3, name)]);
        self.append(name, rules);
    }

    pub fn append(&mut self, chain: &str, rules: impl IntoIterator<Item = Rule>) {
        for rule in rules {
            self.add(libc::NFT_MSG_NEWRULE, &[text(2, chain), nest(4, &rule.0)]);
        }
    }

    /// Removes all of a chain's rules.
    pub fn flush(&mut self, chain: &str) {
        self.add(libc::NFT_MSG_DELRULE, &[text(2, chain)]);
    }

    /// Leaves a text in the table, as the comments of a chain that no packet passes.
    pub fn note(&mut self, note: &str) {
        self.inner_chain("note", []);
        for part in note.as_bytes().chunks(COMMENT) {
            let comment = [&[0, part.len() as u8 + 1], part, &[0]].concat();
            self.add(
                libc::NFT_MSG_NEWRULE,
                &[text(2, "note"), attribute(RULE_USERDATA, &comment)],
            );
        }
    }
}

/// The name of a rule's chain, and what the rule does. For a table or a chain, the name is empty.
pub type Entry = (String, Vec<u8>);

/// A table as the kernel has it now.
pub struct Found {
    pub note: Vec<u8>,
    /// Changes with any flag, chain or rule.
    pub listing: Vec<u8>,
}

#[derive(Debug)]
pub struct Nftables(Netlink);

impl AsFd for Nftables {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Nftables {
    /// In the caller's network namespace.
    pub fn open() -> Result<Self> {
        Netlink::of(Some(rustix::net::netlink::NETFILTER)).map(Self)
    }

    pub fn tables(&self) -> Result<Vec<String>> {
        let all = self.dump_all(libc::NFT_MSG_GETTABLE)?;
        Ok(all.iter().map(|it| name(it, TABLE)).collect())
    }

    /// All of it takes effect at once, or none.
    pub fn load(&self, table: &Table) -> Result<()> {
        let loaded = self.commit(&table.messages);
        loaded.with_context(|| {
            format!(
                "load the nftables table {} (it needs nf_tables with conntrack, reject and NAT)",
                table.name
            )
        })
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let removed = self.commit(&[(
            libc::NFT_MSG_DELTABLE,
            [&INET[..], &text(TABLE, name)].concat(),
        )]);
        unless(&[libc::ENOENT], removed)
            .map(drop)
            .with_context(|| format!("remove the nftables table {name}"))
    }

    pub fn find(&self, name: &str) -> Result<Option<Found>> {
        let table = self.dump(libc::NFT_MSG_GETTABLE, name)?;
        if table.is_empty() {
            return Ok(None);
        }
        let chains = self.dump(libc::NFT_MSG_GETCHAIN, name)?;
        let rules = self.dump(libc::NFT_MSG_GETRULE, name)?;
        let comments = rules.iter().filter_map(|rule| value(rule, RULE_USERDATA));
        let note = comments.flat_map(|it| {
            it.get(2..it.len().saturating_sub(1))
                .unwrap_or_default()
                .to_vec()
        });
        Ok(Some(Found {
            note: note.collect(),
            listing: [table, chains, rules].concat().concat(),
        }))
    }

    /// What a table does, without the numbers that tell how it came about: its flags, chains and rules.
    pub fn contents(&self, table: &str) -> Result<Option<Vec<Entry>>> {
        let mut contents = Vec::new();
        for (message, kinds) in [
            (libc::NFT_MSG_GETTABLE, &[2][..]),
            (libc::NFT_MSG_GETCHAIN, &[3, 4, 5, 7]),
            (libc::NFT_MSG_GETRULE, &[4]),
        ] {
            for entry in self.dump(message, table)? {
                let chain = (message == libc::NFT_MSG_GETRULE).then(|| name(&entry, 2));
                let values = kinds.iter().filter_map(|&kind| value(&entry, kind));
                contents.push((chain.unwrap_or_default(), values.flatten().collect()));
            }
        }
        Ok(Some(contents).filter(|it| !it.is_empty()))
    }

    /// The attributes of each entry that belongs to the table.
    fn dump(&self, message: i32, table: &str) -> Result<Vec<Vec<u8>>> {
        let mut all = self.dump_all(message)?;
        all.retain(|it| name(it, TABLE) == table);
        Ok(all)
    }

    fn dump_all(&self, message: i32) -> Result<Vec<Vec<u8>>> {
        let all = self
            .0
            .converse(&request(kind(message), NLM_F_DUMP, &INET))
            .context("list the nftables rules")?;
        let attributes = |it: &Vec<u8>| Some(it.get(INET.len()..)?.to_vec());
        Ok(all.iter().filter_map(attributes).collect())
    }

    /// Errors are answered in any case, and ahead of the answer that the last message asks for.
    fn commit(&self, messages: &[(i32, Vec<u8>)]) -> Result<()> {
        let edge = |message: i32| {
            request(
                message as u16,
                0,
                &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8],
            )
        };
        let mut batch = edge(libc::NFNL_MSG_BATCH_BEGIN);
        for (index, (message, body)) in messages.iter().enumerate() {
            let creates = if [libc::NFT_MSG_DELTABLE, libc::NFT_MSG_DELRULE].contains(message) {
                0
            } else {
                NLM_F_CREATE | NLM_F_APPEND
            };
            let answer = if index + 1 == messages.len() {
                NLM_F_ACK
            } else {
                0
            };
            batch.extend(request(kind(*message), creates | answer, body));
        }
        batch.extend(edge(libc::NFNL_MSG_BATCH_END));
        self.0.converse(&batch).map(drop)
    }
}

fn name(attributes: &[u8], kind: u16) -> String {
    let bytes = value(attributes, kind).unwrap_or_default();
    String::from_utf8_lossy(&bytes)
        .trim_end_matches('\0')
        .into()
}

fn value(attributes: &[u8], kind: u16) -> Option<Vec<u8>> {
    let found = NlasIterator::new(attributes)
        .map_while(Result::ok)
        .find(|it| it.kind() == kind);
    found.map(|it| it.value().into())
}
