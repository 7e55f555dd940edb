// Prints its own stack as the Go runtime names it, then waits for its input to close.
package main

import (
	"fmt"
	"os"
	"runtime"
	"sort"
	"strings"
)

//go:noinline
func report() {
	pcs := make([]uintptr, 32)
	frames := runtime.CallersFrames(pcs[:runtime.Callers(2, pcs)])
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		fmt.Printf("%s %#x\n", frame.Function, frame.PC+1)
	}
	fmt.Println()
}

func inner() { report() }

func outer() { inner() }

//go:noinline
func visit(r rune) rune {
	outer()
	return r
}

func main() {
	sort.Search(1, func(int) bool { return strings.Map(visit, "x") == "" })
	os.Stdin.Read(make([]byte, 1))
}
