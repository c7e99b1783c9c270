//! The fuzzer's ways into all that reads a workload's bytes in the gateway.

use super::packet::{Kind, Packet};
use super::{dns, inspect, secrets};

/// What a client sends on a connection. However it is cut up, no host gets by unseen.
pub fn stream(bytes: &[u8]) {
    let whole = inspect::replay(bytes, bytes.len()).0;
    let pieces = inspect::replay(bytes, 5).0;
    assert_eq!(whole.ok(), pieces.ok());
    let _ = inspect::first_host(bytes);
}

/// A request to a secret's host, and that host's WebSocket frames.
pub fn decrypted(bytes: &[u8]) {
    secrets::fuzz_request(bytes);
    secrets::fuzz_frames(bytes);
}

/// A packet from the tun, and a DNS message.
pub fn packet(bytes: &[u8]) {
    let _ = dns::question(bytes).map(|(message, ..)| message.truncate().to_vec());
    let Some(packet) = Packet::parse(bytes) else {
        return;
    };
    // An answer to an answer would go round for ever.
    let refusal = packet.refusal();
    assert!(refusal.is_none_or(|it| Packet::parse(&it).is_none()));
    if let Kind::Datagram(payload) = &packet.kind {
        let _ = dns::question(payload);
        let reply = packet.reply(payload).and_then(|it| Packet::parse(&it));
        assert!(reply.is_none_or(|it| (it.from, it.to) == (packet.to, packet.from)));
    }
}
