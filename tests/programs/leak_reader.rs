// Reads the wall clock as often as each line says.
use std::io::{BufRead, BufReader, Write};

fn main() {
    let port: u16 = std::env::args().nth(1).unwrap().parse().unwrap();
    for peer in std::net::TcpListener::bind(("127.0.0.1", port)).unwrap().incoming() {
        let mut peer = peer.unwrap();
        if let Some(Ok(line)) = BufReader::new(&peer).lines().next() {
            for _ in 0..line.parse().unwrap() {
                std::hint::black_box(std::time::SystemTime::now());
            }
            peer.write_all(b"done\n").unwrap();
        }
    }
}
