// Like inject_tree.c. The line "signalled" writes once, under a stream of the runtime's own signal.
package main

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"syscall"
	"time"
)

func put() int {
	var errno syscall.Errno
	errors.As(os.WriteFile("tree.log", []byte("x"), 0o600), &errno)
	return int(errno)
}

func signalled() string {
	thread, done, sent := syscall.Gettid(), make(chan bool), 0
	go func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(time.Millisecond):
				syscall.Tgkill(os.Getpid(), thread, syscall.SIGURG)
				sent++
			}
		}
	}()
	errno := put()
	done <- true
	return fmt.Sprintf("errno=%d signalled=%t", errno, sent > 0)
}

func tree() string {
	inThread := make(chan int)
	go func() { inThread <- put() }()
	child := exec.Command(os.Args[0])
	child.Run()
	return fmt.Sprintf("uid=%d main=%d thread=%d child=%d", os.Getuid(), put(), <-inThread, child.ProcessState.ExitCode())
}

func main() {
	// Every other goroutine is now on another thread.
	runtime.LockOSThread()
	if len(os.Args) == 1 {
		os.Exit(put())
	}
	port, _ := strconv.Atoi(os.Args[1])
	server, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port})
	if err != nil {
		panic(err)
	}
	for {
		client, _ := server.Accept()
		switch line, _ := bufio.NewReader(client).ReadString('\n'); line {
		case "tree\n":
			fmt.Fprintln(client, tree())
		case "signalled\n":
			fmt.Fprintln(client, signalled())
		}
		client.Close()
	}
}
