// A busy HTTP server: PORT JOURNAL. It exits if a write fails with anything but EIO, or if a
// clock runs backwards.
package main

import (
	"errors"
	"log"
	"net/http"
	"os"
	"syscall"
	"time"
)

func main() {
	journal, err := os.Create(os.Args[2])
	if err != nil {
		log.Fatal(err)
	}
	record := func() error {
		began := time.Now()
		_, err := journal.WriteAt([]byte("entry"), 0)
		if err != nil && !errors.Is(err, syscall.EIO) || time.Since(began) < 0 {
			log.Fatal("harmed: ", err)
		}
		return err
	}
	for i := 0; i < 3; i++ {
		go func() {
			for range time.Tick(2 * time.Millisecond) {
				record()
			}
		}()
	}
	log.Fatal(http.ListenAndServe("127.0.0.1:"+os.Args[1], http.HandlerFunc(
		func(w http.ResponseWriter, _ *http.Request) {
			if err := record(); err != nil {
				http.Error(w, err.Error(), http.StatusInternalServerError)
			}
		})))
}
