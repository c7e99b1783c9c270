//! Writes and reads nftables tables.

mod rule;

use std::os::fd::{AsFd, BorrowedFd};

use libc::{
    NFT_MSG_DELRULE, NFT_MSG_DELTABLE, NFT_MSG_GETCHAIN, NFT_MSG_GETRULE, NFT_MSG_GETTABLE,
    NFT_MSG_NEWCHAIN, NFT_MSG_NEWRULE, NFT_MSG_NEWTABLE,
};
use netlink_packet_core::{
    DefaultNla, NLA_F_NESTED, NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, NlasIterator,
};

pub use self::rule::{Direction, Rule, rule};
use super::netlink::{Netlink, bytes, request};
use base::error::{Context, Result, unless};

/// A message's own header: the family `inet`, which is IPv4 and IPv6 together.
const INET: [u8; 4] = [libc::NFPROTO_INET as u8, 0, 0, 0];
/// The attribute that names the table, in a table's, a chain's and a rule's message alike.
const TABLE: u16 = 1;
const RULE_USERDATA: u16 = 7;

/// The longest comment that `nft` shows.
const LONGEST_COMMENT: usize = 127;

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

fn message_type(message: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
}

/// A table that is yet to be loaded, or changes to one.
pub struct Table {
    name: String,
    messages: Vec<(i32, Vec<u8>)>,
}

impl Table {
    pub fn new(name: &str) -> Self {
        let mut table = Self::existing(name);
        table.add(NFT_MSG_NEWTABLE, &[]);
        table
    }

    pub fn existing(name: &str) -> Self {
        Self {
            name: name.into(),
            messages: Vec::new(),
        }
    }

    fn add(&mut self, message: i32, attributes: &[Vec<u8>]) {
        let body = [&INET[..], &text(TABLE, &self.name), &attributes.concat()].concat();
        self.messages.push((message, body));
    }

    /// Adds a chain that the kernel runs at `hook`. `kind` is `filter`, `route` or `nat`.
    pub fn chain(&mut self, name: &'static str, kind: &str, hook: i32, priority: i32) -> Chain<'_> {
        let hook = nest(4, &[number(1, hook as u32), number(2, priority as u32)]);
        self.add(NFT_MSG_NEWCHAIN, &[text(3, name), hook, text(7, kind)]);
        Chain { table: self, name }
    }

    /// Adds a chain that only other chains lead to. Add it before them.
    pub fn inner_chain(&mut self, name: &'static str) -> Chain<'_> {
        self.add(NFT_MSG_NEWCHAIN, &[text(3, name)]);
        Chain { table: self, name }
    }

    pub fn append(&mut self, chain: &str, rules: impl IntoIterator<Item = Rule>) {
        for rule in rules {
            self.add(NFT_MSG_NEWRULE, &[text(2, chain), nest(4, &rule.0)]);
        }
    }

    /// Removes all of a chain's rules.
    pub fn flush(&mut self, chain: &str) {
        self.add(NFT_MSG_DELRULE, &[text(2, chain)]);
    }

    /// Leaves a text in the table, as the comments of a chain that no packet passes.
    pub fn note(&mut self, note: &str) {
        self.inner_chain("note");
        for part in note.as_bytes().chunks(LONGEST_COMMENT) {
            let comment = [&[0, part.len() as u8 + 1], part, &[0]].concat();
            let comment = attribute(RULE_USERDATA, &comment);
            self.add(NFT_MSG_NEWRULE, &[text(2, "note"), comment]);
        }
    }
}

pub struct Chain<'a> {
    table: &'a mut Table,
    name: &'static str,
}

impl Chain<'_> {
    pub fn add(&mut self, rule: Rule) {
        self.extend([rule]);
    }

    pub fn extend(&mut self, rules: impl IntoIterator<Item = Rule>) {
        self.table.append(self.name, rules);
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
        let all = self.dump_all(NFT_MSG_GETTABLE)?;
        Ok(all.iter().map(|it| name(it, TABLE)).collect())
    }

    /// The whole table takes effect at once, or nothing of it does.
    pub fn load(&self, table: &Table) -> Result<()> {
        let needs = "it needs nf_tables with conntrack, reject and NAT";
        self.commit(table)
            .with_context(|| format!("load the nftables table {} ({needs})", table.name))
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let mut table = Table::existing(name);
        table.add(NFT_MSG_DELTABLE, &[]);
        unless(&[libc::ENOENT], self.commit(&table))
            .map(drop)
            .with_context(|| format!("remove the nftables table {name}"))
    }

    pub fn find(&self, name: &str) -> Result<Option<Found>> {
        let table = self.dump(NFT_MSG_GETTABLE, name)?;
        if table.is_empty() {
            return Ok(None);
        }
        let chains = self.dump(NFT_MSG_GETCHAIN, name)?;
        let rules = self.dump(NFT_MSG_GETRULE, name)?;
        let comments = rules.iter().filter_map(|rule| value(rule, RULE_USERDATA));
        // A comment has its type and its length in front, and a NUL behind.
        let text = |it: Vec<u8>| Some(it.get(2..it.len().checked_sub(1)?)?.to_vec());
        Ok(Some(Found {
            note: comments.filter_map(text).flatten().collect(),
            listing: [table, chains, rules].concat().concat(),
        }))
    }

    /// A table's flags, chains and rules, without their handles. It is empty if there is no such table.
    pub fn contents(&self, table: &str) -> Result<Vec<Entry>> {
        let mut contents = Vec::new();
        for (message, kinds) in [
            (NFT_MSG_GETTABLE, &[2][..]),
            (NFT_MSG_GETCHAIN, &[3, 4, 5, 7]),
            (NFT_MSG_GETRULE, &[4]),
        ] {
            for entry in self.dump(message, table)? {
                let chain = (message == NFT_MSG_GETRULE).then(|| name(&entry, 2));
                let values = kinds.iter().filter_map(|&kind| value(&entry, kind));
                contents.push((chain.unwrap_or_default(), values.flatten().collect()));
            }
        }
        Ok(contents)
    }

    /// The attributes of each entry that belongs to the table.
    fn dump(&self, message: i32, table: &str) -> Result<Vec<Vec<u8>>> {
        let mut all = self.dump_all(message)?;
        all.retain(|it| name(it, TABLE) == table);
        Ok(all)
    }

    fn dump_all(&self, message: i32) -> Result<Vec<Vec<u8>>> {
        let dump = request(message_type(message), NLM_F_DUMP, &INET);
        let all = self.0.converse(&dump).context("list the nftables rules")?;
        let attributes = |it: &Vec<u8>| Some(it.get(INET.len()..)?.to_vec());
        Ok(all.iter().filter_map(attributes).collect())
    }

    /// Only the last message asks for an acknowledgement. The kernel reports any error ahead of that.
    fn commit(&self, table: &Table) -> Result<()> {
        let subsystem = [0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8];
        let edge = |message: i32| request(message as u16, 0, &subsystem);
        let mut batch = edge(libc::NFNL_MSG_BATCH_BEGIN);
        for (index, (message, body)) in table.messages.iter().enumerate() {
            let mut flags = match *message {
                NFT_MSG_DELTABLE | NFT_MSG_DELRULE => 0,
                _ => NLM_F_CREATE | NLM_F_APPEND,
            };
            if index + 1 == table.messages.len() {
                flags |= NLM_F_ACK;
            }
            batch.extend(request(message_type(*message), flags, body));
        }
        batch.extend(edge(libc::NFNL_MSG_BATCH_END));
        self.0.converse(&batch).map(drop)
    }
}

fn name(attributes: &[u8], kind: u16) -> String {
    let bytes = value(attributes, kind).unwrap_or_default();
    String::from_utf8_lossy(bytes.strip_suffix(&[0]).unwrap_or(&bytes)).into()
}

fn value(attributes: &[u8], kind: u16) -> Option<Vec<u8>> {
    let mut all = NlasIterator::new(attributes).map_while(Result::ok);
    Some(all.find(|it| it.kind() == kind)?.value().into())
}
