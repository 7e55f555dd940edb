// Answers a line on a port with JSON: "read" gives the wall clock's seconds by every route, "exec"
// the same from a child, and "draw" some entropy.
package main

import (
	"bufio"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"syscall"
	"time"
	"unsafe"
)

func readClocks(out io.Writer) {
	var day syscall.Timeval
	var raw syscall.Timespec
	syscall.Gettimeofday(&day)
	syscall.Syscall(syscall.SYS_CLOCK_GETTIME, 0, uintptr(unsafe.Pointer(&raw)), 0)
	fmt.Fprintf(out, "[%d,%d,%d]\n", time.Now().Unix(), day.Sec, raw.Sec)
}

func main() {
	if len(os.Args) < 2 {
		readClocks(os.Stdout)
		return
	}
	server, err := net.Listen("tcp", "127.0.0.1:"+os.Args[1])
	if err != nil {
		panic(err)
	}
	for {
		client, _ := server.Accept()
		switch line, _ := bufio.NewReader(client).ReadString('\n'); line {
		case "read\n":
			readClocks(client)
		case "exec\n":
			said, _ := exec.Command("/proc/self/exe").Output()
			client.Write(said)
		case "draw\n":
			drawn := make([]byte, 16)
			rand.Read(drawn)
			fmt.Fprintf(client, "[\"%x\"]\n", drawn)
		}
		client.Close()
	}
}
