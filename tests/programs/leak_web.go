// An HTTP server. /wall and /draw leak ?n= times, and any other path only answers.
package main

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"os"
	"strconv"
	"time"
)

var last time.Time

func stampOrder() { last = time.Now() }

func makeToken() { rand.Read(make([]byte, 16)) }

func main() {
	jobs := map[string]func(){"/wall": stampOrder, "/draw": makeToken}
	handle := func(w http.ResponseWriter, r *http.Request) {
		count, _ := strconv.Atoi(r.URL.Query().Get("n"))
		for i := 0; i < count; i++ {
			jobs[r.URL.Path]()
		}
		fmt.Fprint(w, "done")
	}
	server := http.Server{
		Addr:        "127.0.0.1:" + os.Args[1],
		Handler:     http.HandlerFunc(handle),
		ReadTimeout: time.Minute,
	}
	panic(server.ListenAndServe())
}
