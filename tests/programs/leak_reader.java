// Reads the wall clock as often as each line says.
import java.io.*;
import java.net.*;

class LeakReader {
    public static void main(String[] args) throws IOException {
        var server = new ServerSocket(Integer.parseInt(args[0]), 8, InetAddress.getLoopbackAddress());
        while (true) {
            try (var peer = server.accept()) {
                var line = new BufferedReader(new InputStreamReader(peer.getInputStream())).readLine();
                if (line == null) continue;
                for (int left = Integer.parseInt(line); left > 0; left--) System.currentTimeMillis();
                peer.getOutputStream().write("done\n".getBytes());
            }
        }
    }
}
