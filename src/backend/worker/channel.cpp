#include "channel.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <climits>

namespace shardiff {

bool Channel::ready_within(double seconds) const {
  pollfd waiting{socket_, POLLIN, 0};
  const auto milliseconds = static_cast<int>(std::min<double>(1000 * seconds, INT_MAX));
  int ready = 0;
  while ((ready = poll(&waiting, 1, milliseconds)) < 0 && errno == EINTR) {
  }
  return ready != 0;
}

void Channel::send(const Tensor& tensor) const {
  send(tensor.dtype());
  send(tensor.shape());
  write_bytes(tensor.in_memory().data().get(), static_cast<std::size_t>(tensor.byte_count()));
}

void Channel::fill(Tensor& tensor) const {
  const auto dtype = receive<DType>();
  const TensorBuilder builder(dtype, receive<Shape>());
  tensor = builder.finish();
  read_bytes(builder.data(), static_cast<std::size_t>(tensor.byte_count()));
}

void Channel::write_bytes(const void* data, std::size_t size) const {
  for (std::size_t done = 0; done < size;) {
    const auto sent =
        ::send(socket_, static_cast<const char*>(data) + done, size - done, MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) throw Closed();
    done += static_cast<std::size_t>(std::max<ssize_t>(sent, 0));
  }
}

void Channel::read_bytes(void* data, std::size_t size) const {
  for (std::size_t done = 0; done < size;) {
    const auto received = recv(socket_, static_cast<char*>(data) + done, size - done, MSG_WAITALL);
    if (received == 0 || (received < 0 && errno != EINTR)) throw Closed();
    done += static_cast<std::size_t>(std::max<ssize_t>(received, 0));
  }
}

}  // namespace shardiff
